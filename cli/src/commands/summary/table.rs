//! Sums by name, in bounded memory.

use std::cmp::Reverse;

use foldhash::HashMap;

use super::sums::Sums;

/// Stands for a name or cause that the line lacks.
pub const UNRECORDED: &str = "(unrecorded)";
/// The row of all names for which a table has no room.
const OTHERS: &str = "(others)";

/// For users, partitions and nodes.
pub type Names = Table<50_000>;
/// For the plugin's own words, such as modes and causes.
pub type Words = Table<1000>;

/// Sums by name, with a row of their own for at most `MOST` names.
#[derive(Debug, Default)]
pub struct Table<const MOST: usize> {
    positions: HashMap<Box<str>, u32>,
    rows: Vec<Sums>,
}

impl<const MOST: usize> Table<MOST> {
    /// The position of a name's row, which is made if it is new.
    pub fn position(&mut self, name: Option<&str>) -> u32 {
        let name = name.filter(|it| !it.is_empty()).unwrap_or(UNRECORDED);
        if let Some(&position) = self.positions.get(name) {
            return position;
        }
        let name = if self.rows.len() < MOST { name } else { OTHERS };
        *self.positions.entry(name.into()).or_insert_with(|| {
            self.rows.push(Sums::default());
            self.rows.len() as u32 - 1
        })
    }

    pub fn at(&mut self, position: u32) -> &mut Sums {
        &mut self.rows[position as usize]
    }

    /// Counts one step under a name.
    pub fn count_step(&mut self, name: Option<&str>) {
        let position = self.position(name);
        self.at(position).steps += 1;
    }

    pub fn get(&self, name: &str) -> Option<&Sums> {
        Some(&self.rows[*self.positions.get(name)? as usize])
    }

    /// The rows, the worst first.
    pub fn ranked<T: Ord>(&self, badness: impl Fn(&Sums) -> T) -> Vec<(&str, &Sums)> {
        let named = self.positions.iter();
        let mut rows = Vec::from_iter(named.map(|(name, &at)| (&**name, &self.rows[at as usize])));
        rows.sort_by_key(|&(name, sums)| (Reverse((badness(sums), sums.tasks)), name));
        rows
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_past_the_limit_share_a_row() {
        let mut table = Table::<5>::default();
        for user in (0..15).chain([0]) {
            table.count_step(Some(&user.to_string()));
        }
        let steps = |name| table.get(name).unwrap().steps;
        assert_eq!((table.rows.len(), steps(OTHERS), steps("0")), (6, 10, 2));
    }
}
