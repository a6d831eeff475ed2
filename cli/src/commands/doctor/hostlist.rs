//! Slurm's bracket notation, for node names and device files: `gpu[01-03,7],login1`.

use std::ops::RangeInclusive;

/// More names than any one line of a real cluster has. A list is cut off here.
const MOST_NAMES: usize = 1 << 17;

/// A range of numbers, and the width to which each is padded with zeros.
type Numbers = (RangeInclusive<u64>, usize);

/// One item of a list: some text, and then each pair of brackets with the text after it.
struct Pattern<'a> {
    prefix: &'a str,
    brackets: Vec<(Vec<Numbers>, &'a str)>,
}

impl<'a> Pattern<'a> {
    fn parse(text: &'a str) -> Option<Self> {
        let numbers = |range: &str| {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            Some((
                first.parse().ok()?..=last.parse().ok()?,
                first.len().min(20),
            ))
        };
        let brackets = |piece: &'a str| {
            let (ranges, after) = piece.split_once(']')?;
            Some((
                ranges.split(',').map(numbers).collect::<Option<_>>()?,
                after,
            ))
        };
        let mut pieces = text.split('[');
        Some(Self {
            prefix: pieces.next()?,
            brackets: pieces.map(brackets).collect::<Option<_>>()?,
        })
    }

    fn names(&self) -> Vec<String> {
        let mut names = vec![self.prefix.to_owned()];
        for (ranges, after) in &self.brackets {
            let numbers = ranges.iter().flat_map(|(range, width)| {
                let written = move |number| format!("{number:0width$}{after}");
                range.clone().map(written)
            });
            let longer = (names.iter())
                .flat_map(|name| numbers.clone().map(move |end| format!("{name}{end}")));
            names = longer.take(MOST_NAMES).collect();
        }
        names
    }

    fn has(&self, name: &str) -> bool {
        let mut rests = Vec::from_iter(name.strip_prefix(self.prefix));
        for (ranges, after) in &self.brackets {
            let is_listed = |digits: &str| {
                digits.parse::<u64>().is_ok_and(|number| {
                    let matches = |(range, width): &Numbers| {
                        range.contains(&number) && digits == format!("{number:0width$}")
                    };
                    ranges.iter().any(matches)
                })
            };
            rests = (rests.into_iter())
                .flat_map(|rest| (1..=20).filter_map(move |end| rest.split_at_checked(end)))
                .filter(|(digits, _)| is_listed(digits))
                .filter_map(|(_, rest)| rest.strip_prefix(after))
                .collect();
            rests.sort_unstable();
            rests.dedup();
        }
        rests.contains(&"")
    }
}

/// Splits a list into its items. An item that is not valid bracket notation is taken as a plain name.
fn items(list: &str) -> impl Iterator<Item = Pattern<'_>> {
    let mut depth = 0;
    let texts = list.split(move |character| {
        match character {
            '[' => depth += 1,
            ']' => depth -= 1,
            _ => {}
        }
        matches!(character, ',' | ' ' | '\t') && depth == 0
    });
    texts.filter(|text| !text.is_empty()).map(|text| {
        Pattern::parse(text).unwrap_or(Pattern {
            prefix: text,
            brackets: Vec::new(),
        })
    })
}

/// The names in order.
pub fn expand(list: &str) -> Vec<String> {
    items(list)
        .flat_map(|item| item.names())
        .take(MOST_NAMES)
        .collect()
}

/// Whether the list has this name. The time does not grow with the size of a range.
pub fn contains(list: &str, name: &str) -> bool {
    items(list).any(|item| item.has(name))
}

/// A short list that expands to these names, in this order.
pub fn compress<'a>(names: impl IntoIterator<Item = &'a String>) -> String {
    let split = |name: &'a String| {
        let prefix = name.trim_end_matches(|it: char| it.is_ascii_digit());
        (prefix, &name[prefix.len()..])
    };
    let follows = |a: &(&str, &str), b: &(&str, &str)| {
        let next = a.1.parse::<u64>().ok().and_then(|it| it.checked_add(1));
        next.is_some_and(|next| b.1 == format!("{next:0width$}", width = a.1.len()))
    };
    let range = |run: &[(&str, &str)]| match run {
        [(_, first), .., (_, last)] => format!("{first}-{last}"),
        _ => run[0].1.to_owned(),
    };
    let names: Vec<(&str, &str)> = names.into_iter().map(split).collect();
    let families = names.chunk_by(|a, b| a.0 == b.0 && !a.1.is_empty() && !b.1.is_empty());
    let items = families.map(|family| match family {
        [(prefix, number)] => format!("{prefix}{number}"),
        _ => {
            let ranges: Vec<String> = family.chunk_by(follows).map(range).collect();
            format!("{}[{}]", family[0].0, ranges.join(","))
        }
    });
    items.collect::<Vec<_>>().join(",")
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The forms are those of slurm.conf(5), under NodeName.
    #[test]
    fn ranges_keep_their_zeros_and_multiply() {
        assert_eq!(
            expand("lx[09-10,15],login"),
            ["lx09", "lx10", "lx15", "login"]
        );
        assert_eq!(
            expand("r[0-1]_b[0-1]"),
            ["r0_b0", "r0_b1", "r1_b0", "r1_b1"]
        );
    }

    #[test]
    fn junk_stands_for_itself_and_huge_ranges_end() {
        assert_eq!(expand("n[1-"), ["n[1-"]);
        assert_eq!(expand("n[a]"), ["n[a]"]);
        assert_eq!(expand("n[0-99999999999]").len(), MOST_NAMES);
    }

    #[test]
    fn a_name_is_in_a_list_only_with_the_lists_zeros() {
        let list = "n[1-99999999999],gpu1[08-12]b[0-1],login";
        for name in ["n1", "n99999999999", "gpu109b1", "login"] {
            assert!(contains(list, name), "{name}");
        }
        for name in ["n01", "n0", "n", "n+1", "gpu19b1", "gpu109b", "login1"] {
            assert!(!contains(list, name), "{name}");
        }
    }

    #[test]
    fn compressing_undoes_expanding() {
        for list in ["n1", "n[8-11,13],login,g[008-010]", "n[1,02]", "a,a1"] {
            assert_eq!(compress(&expand(list)), list);
        }
    }
}
