//! Long-lived sandboxes and their operations.

rows! {
    after super::credentials::END;
}
