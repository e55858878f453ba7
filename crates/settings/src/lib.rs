//! Tutti's settings, each declared once.
