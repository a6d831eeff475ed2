//! A job, as squeue names it.

use std::fmt;
use std::str::FromStr;

/// `7`, or `7_2` for an element of an array.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct JobName {
    pub id: u32,
    pub element: Option<u32>,
}

impl FromStr for JobName {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let number = |text: &str| {
            text.parse()
                .or(Err("expected a job's id, such as 70 or 70_2"))
        };
        let (id, element) = match text.split_once('_') {
            Some((array, element)) => (number(array)?, Some(number(element)?)),
            None => (number(text)?, None),
        };
        Ok(Self { id, element })
    }
}

impl fmt::Display for JobName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.id)?;
        if let Some(element) = self.element {
            write!(f, "_{element}")?;
        }
        Ok(())
    }
}
