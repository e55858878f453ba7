//! What a rank publishes about itself, and how that reaches the other ranks.
//!
//! On one host they read its [`status_block`]. Between hosts the [`failure_detector`] carries a [`snapshot`] of it.
//! What follows from that is for [`diagnose`](crate::diagnose) to say.

pub mod awaited;
pub mod ballot_box;
pub mod call_kind;
pub mod call_log;
pub mod failure_detector;
pub mod ledger;
pub mod process_block;
pub mod report;
pub mod snapshot;
pub mod status_block;
pub mod whereabouts;
