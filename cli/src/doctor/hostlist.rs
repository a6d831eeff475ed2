//! Slurm's bracket notation, for node names and device files: `gpu[01-03,7],login1`.

/// More names than any cluster has. A list is cut off here.
const MOST: usize = 1 << 20;

/// The names in order. An item that is not in the notation stands for itself.
pub fn expand(list: &str) -> Vec<String> {
    let mut depth = 0;
    let items = list.split(|character| {
        depth += i32::from(character == '[') - i32::from(character == ']');
        character == ',' && depth == 0
    });
    let names = items.filter(|item| !item.is_empty());
    names
        .flat_map(|item| expand_item(item).unwrap_or(vec![item.into()]))
        .take(MOST)
        .collect()
}

fn expand_item(item: &str) -> Option<Vec<String>> {
    let mut pieces = item.split('[');
    let mut names = vec![pieces.next()?.to_owned()];
    for piece in pieces {
        let (ranges, after) = piece.split_once(']')?;
        let ranges = ranges.split(',').map(|range| {
            let (first, last) = range.split_once('-').unwrap_or((range, range));
            Some((
                first.parse::<u64>().ok()?..=last.parse().ok()?,
                first.len().min(20),
            ))
        });
        let ranges: Vec<_> = ranges.collect::<Option<_>>()?;
        let numbers = ranges
            .into_iter()
            .flat_map(|(range, width)| range.map(move |n| (n, width)));
        let longer = names.iter().flat_map(|name| {
            numbers
                .clone()
                .map(move |(n, width)| format!("{name}{n:0width$}{after}"))
        });
        names = longer.take(MOST).collect();
    }
    Some(names)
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
        assert_eq!(expand("n[0-99999999999]").len(), MOST);
    }
}
