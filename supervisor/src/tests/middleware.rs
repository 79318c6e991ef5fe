//! These tests run middleware against an in-memory tonic service, whose behaviour each test
//! scripts.

mod budgets;
mod failures;
mod harness;
mod mock_service;
mod requests;
mod results;
mod sessions;
