//! Reading only some of the TOML's tables, so that a typo stops only the program that needs them.

use super::Site;

const PLACEMENT: [&str; 6] = ["partitions", "qos", "accounts", "users", "nic", "devices"];
const PROLOG: [&str; 1] = ["prolog"];
const SHARED: [&str; 1] = ["slurm"];

/// The tables that a program needs. A table with an unknown name could be a misspelling of any other, so it is
/// an error for every program.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Tables {
    /// Every table.
    All,
    /// All but `[prolog]`.
    Placement,
    /// `[prolog]` and `[slurm]`.
    Prolog,
}

impl Site {
    /// As [`Site::parse`], but a mistake in a table that is not needed is ignored.
    pub fn parse_tables(text: &str, needed: Tables) -> Result<Self, String> {
        Self::parse(text).or_else(|error| match needed {
            Tables::All => Err(error),
            Tables::Placement => Self::parse(&without(text, &PROLOG)),
            Tables::Prolog => Self::parse(&without(text, &PLACEMENT)),
        })
    }

    /// The first mistake in each table, each starting with its line's number.
    pub fn problems(text: &str) -> Vec<String> {
        let Err(first) = Self::parse(text) else {
            return Vec::new();
        };
        let names = [&PLACEMENT[..], &PROLOG, &SHARED].concat();
        let mut problems = vec![first];
        for name in &names {
            let others: Vec<&str> = names.iter().copied().filter(|it| it != name).collect();
            let problem = Self::parse(&without(text, &others)).err();
            if let Some(problem) = problem
                && !problems.contains(&problem)
            {
                problems.push(problem);
            }
        }
        problems
    }
}

/// The text with these tables' lines emptied. It goes by lines and not by TOML's grammar, since the
/// mistake may be one of grammar, such as a missing quote.
fn without(text: &str, names: &[&str]) -> String {
    let is_named = |line: &str| {
        let key = line.trim_start_matches(['[', ' ', '\t', '"', '\'']);
        let end = |c: char| !c.is_alphanumeric() && !"_-".contains(c);
        key.split(end)
            .next()
            .is_some_and(|key| names.contains(&key))
    };
    let mut in_named_table = None;
    let mut kept = String::new();
    for line in text.trim_start_matches('\u{feff}').lines() {
        if line.trim_start().starts_with('[') {
            in_named_table = Some(is_named(line));
        }
        // Before the first header, a dotted key names its table.
        if !in_named_table.unwrap_or_else(|| is_named(line)) {
            kept += line;
        }
        kept.push('\n');
    }
    kept
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Action;

    const NIC: &str = "[nic]\ndeny = [\"mlx5_8\"]\n";
    const REPORT: &str = "[prolog]\naction = \"report\"\n";

    #[test]
    fn a_typo_stops_only_the_program_that_needs_its_table() {
        for typo in [
            "[prolog.levels]\niommu-peer = \"warn\"\n",
            "[prolog.levels]\niommu-peers = warn\n",
            "[ prolog.level\n",
            "prolog.action = 3\n",
        ] {
            let text = format!("{typo}{NIC}");
            let site = Site::parse_tables(&text, Tables::Placement).unwrap();
            assert_eq!(site.nic.deny, ["mlx5_8"]);
            assert!(Site::parse_tables(&text, Tables::Prolog).is_err(), "{typo}");
        }
        for typo in [
            "[nic]\nalow = []\n",
            "[nic]\nallow = [\"mlx5_0\"\n",
            "[users]\nbob = off\n",
            "[devices.\"07:00\"]\n",
        ] {
            let text = format!("{typo}{REPORT}");
            let site = Site::parse_tables(&text, Tables::Prolog).unwrap();
            assert_eq!(site.prolog.action, Action::Report);
            assert!(
                Site::parse_tables(&text, Tables::Placement).is_err(),
                "{typo}"
            );
        }
    }

    #[test]
    fn a_misspelt_table_stops_both() {
        for needed in [Tables::Placement, Tables::Prolog] {
            let error = Site::parse_tables(&format!("{NIC}[prolgo]\n"), needed).unwrap_err();
            assert!(
                error.starts_with("line 3: unknown field `prolgo`"),
                "{error}"
            );
        }
    }

    #[test]
    fn every_tables_mistake_is_listed_with_its_line() {
        let problems = Site::problems("[nic]\nalow = []\n[prolog]\naction = 1\n[slurm]\nbin = 1\n");
        let lines: Vec<&str> = problems.iter().map(|problem| &problem[..6]).collect();
        assert_eq!(lines, ["line 2", "line 4", "line 6"]);
        assert!(Site::problems(NIC).is_empty());
    }
}
