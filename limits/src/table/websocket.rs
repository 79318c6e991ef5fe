//! WebSocket.

rows! {
    after super::rpc::END;
}
