//! The tutti command.
