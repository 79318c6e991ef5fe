//! This module defines how the name server has decided to answer a question.
//!
//! Deciding is quick, but some answers then have to wait for a disk or for another server. The two
//! steps are separate so that the UDP server can limit the answers that wait, and serve other
//! queries in the meantime.

use std::net::Ipv4Addr;

use weir_l7::Host;
use weir_l7::dns::{DnsReply, RecordType};

/// The way in which a question will be answered.
pub(super) enum AnswerPlan {
    /// The answer is known, and is sent at once.
    Reply(DnsReply),
    /// The answer is this new fake IP, which must first be saved in the journal.
    Save(Ipv4Addr),
    /// The answer comes from the host's name servers.
    Forward(RecordQuery),
}

/// A query for records other than addresses.
pub(super) struct RecordQuery {
    /// The name, with any search domain that the policy's spelling of it has.
    pub(super) name: Host,
    /// The type of the records.
    pub(super) record_type: RecordType,
}
