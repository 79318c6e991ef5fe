//! The native sandbox.

rows! {
    after super::policy::END;
}
