//! JSON that is printed as it is made, since the largest machine's would not be small in memory.

use serde::{Serialize, Serializer};

use crate::outcome::{self, Failure};

/// A list whose items are made one at a time.
pub struct Each<I>(pub I);

impl<I: Iterator<Item: Serialize> + Clone> Serialize for Each<I> {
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
