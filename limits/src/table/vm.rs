//! The VM and its channel.

rows! {
    after super::backend::END;
}
