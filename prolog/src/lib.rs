//! The prolog.
