//! What a rank publishes about itself, and how that reaches the other ranks.
//!
//! On one host they read its [`board`]. Between hosts the [`grapevine`] carries a [`sketch`] of it. What follows from
//! that is for [`diagnose`](crate::diagnose) to say.

pub mod awaited;
pub mod board;
pub mod grapevine;
pub mod sketch;
pub mod track;
