//! Text for people.
#![forbid(unsafe_code)]

mod table;

pub use table::table;
