//! This module defines [`BufferedStream`], through which the supervisor reads and writes every
//! connection.
//!
//! The stream has a reader and a writer that can be driven at the same time. It borrows its read
//! buffer from a pool only while there is data, so an idle connection costs almost no memory.

mod buffered;
mod reader;
mod splice;
#[cfg(test)]
mod tests;
mod transport;
mod writer;

pub use self::buffered::BufferedStream;
pub use self::reader::BufferedReader;
pub use self::transport::AsyncTransport;
pub use self::writer::BufferedWriter;
