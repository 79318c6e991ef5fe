//! Delegation and its store.

rows! {
    after super::vm::END;
}
