//! Tutti's host runtime: start-up, links and the engine.
