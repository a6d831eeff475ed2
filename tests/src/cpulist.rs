//! The kernel's two spellings of a set of CPUs or NUMA nodes.

use std::collections::BTreeSet;

/// Reads `0-3,8`. Panics on anything else.
pub fn parse(list: &str) -> BTreeSet<u32> {
    let number = |text: &str| -> u32 {
        text.parse()
            .unwrap_or_else(|_| panic!("not a CPU list: {list:?}"))
    };
    let items = list.trim().split(',').filter(|item| !item.is_empty());
    items
        .flat_map(|item| {
            let (first, last) = item.split_once('-').unwrap_or((item, item));
            number(first)..=number(last)
        })
        .collect()
}

/// Writes `0-3,8`.
pub fn format(ids: &BTreeSet<u32>) -> String {
    let ids: Vec<u32> = ids.iter().copied().collect();
    let runs = ids.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    runs.collect::<Vec<_>>().join(",")
}

/// Writes `00000000,0000010f`, wide enough for `bits` ids.
pub fn mask(ids: &BTreeSet<u32>, bits: u32) -> String {
    let mut words = vec![0u32; bits.div_ceil(32) as usize];
    for id in ids {
        words[*id as usize / 32] |= 1 << (id % 32);
    }
    let words = words.iter().rev().map(|word| format!("{word:08x}"));
    words.collect::<Vec<_>>().join(",")
}
