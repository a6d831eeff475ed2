//! JSON that is printed as it is made, since the whole document for a large machine takes much memory.

use serde::{Serialize, Serializer};

use crate::outcome::{self, Failure};

/// A list whose items are made one at a time.
pub struct LazyList<I>(pub I);

impl<I: Iterator<Item: Serialize> + Clone> Serialize for LazyList<I> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.clone())
    }
}

/// Prints a document, indented.
pub fn print(document: &impl Serialize) -> Result<(), Failure> {
    outcome::stream(|stdout| {
        serde_json::to_writer_pretty(&mut *stdout, document)?;
        writeln!(stdout)
    })
}
