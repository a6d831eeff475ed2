//! Sets of Linux CPU numbers, and the kernel's list and mask notations for them.
#![forbid(unsafe_code)]

use std::fmt;
use std::ops::{BitAnd, BitOr, BitOrAssign, Sub};
use std::str::FromStr;

use super::limits;
use super::text::quoted;

/// A set of Linux CPU numbers. It prints and parses as a list: `0-3,8`.
#[derive(Clone, Default, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
#[serde(transparent)]
pub struct CpuSet {
    /// Never ends in a zero word, so that equal sets compare equal.
    words: Vec<u64>,
}

/// Text that is not a list or mask of numbers within the limit.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum ListError {
    /// Not in the notation.
    #[error("{0} is not a list such as 0-3,8")]
    List(String),
    /// Not hexadecimal.
    #[error("{0} is not a hexadecimal mask")]
    Mask(String),
    /// A number is past the limit.
    #[error("{0} goes past the highest number supported, {max}", max = limits::CPUS - 1)]
    TooLarge(String),
}

impl CpuSet {
    /// Builds a set from 64-bit words, lowest CPUs first.
    pub fn from_words(mut words: Vec<u64>) -> Self {
        while words.last() == Some(&0) {
            words.pop();
        }
        Self { words }
    }

    /// The set as 64-bit words, lowest CPUs first.
    pub fn words(&self) -> &[u64] {
        &self.words
    }

    /// Parses Slurm's `0x00F0` or the kernel's `00000001,000000f0`.
    pub fn from_mask(text: &str) -> Result<Self, ListError> {
        let text = text.trim();
        let digits = text.strip_prefix("0x").unwrap_or(text);
        let mut set = Self::default();
        let mut position = 0u64;
        for group in digits.rsplit(',') {
            if group.is_empty() {
                return Err(ListError::Mask(quoted(text)));
            }
            for (index, digit) in (0u64..).zip(group.chars().rev()) {
                let nibble = digit
                    .to_digit(16)
                    .ok_or_else(|| ListError::Mask(quoted(text)))?;
                for bit in (0..4).filter(|bit| nibble >> bit & 1 == 1) {
                    match u32::try_from(position + index * 4 + bit) {
                        Ok(cpu) if cpu < limits::CPUS => set.insert(cpu),
                        _ => return Err(ListError::TooLarge(quoted(text))),
                    }
                }
            }
            position += 4 * group.len().max(8) as u64;
        }
        Ok(set)
    }

    /// Adds a CPU.
    pub fn insert(&mut self, cpu: u32) {
        let word = cpu as usize / 64;
        if word >= self.words.len() {
            self.words.resize(word + 1, 0);
        }
        self.words[word] |= 1 << (cpu % 64);
    }

    /// Whether the set holds this CPU.
    pub fn contains(&self, cpu: u32) -> bool {
        self.word(cpu as usize / 64) >> (cpu % 64) & 1 == 1
    }

    /// The number of CPUs.
    pub fn len(&self) -> usize {
        self.words
            .iter()
            .map(|word| word.count_ones() as usize)
            .sum()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.words.is_empty()
    }

    /// The CPUs in ascending order.
    pub fn iter(&self) -> impl Iterator<Item = u32> + '_ {
        (0u32..).zip(&self.words).flat_map(|(index, &word)| {
            std::iter::successors(Some(word), |rest| Some(rest & rest.wrapping_sub(1)))
                .take_while(|&rest| rest != 0)
                .map(move |rest| index * 64 + rest.trailing_zeros())
        })
    }

    /// Whether `other` holds every CPU of this set.
    pub fn is_subset(&self, other: &Self) -> bool {
        (0..self.words.len()).all(|index| self.words[index] & !other.word(index) == 0)
    }

    /// Whether the sets have a CPU in common.
    pub fn intersects(&self, other: &Self) -> bool {
        self.words.iter().zip(&other.words).any(|(a, b)| a & b != 0)
    }

    /// [`Self::intersects`], for trying many sets against one that has few of a large machine's CPUs.
    pub(crate) fn intersects_each(&self) -> impl Fn(&Self) -> bool + use<> {
        let words = self.words.iter().copied().enumerate();
        let held: Vec<(usize, u64)> = words.filter(|&(_, word)| word != 0).collect();
        move |other| held.iter().any(|&(at, word)| other.word(at) & word != 0)
    }

    fn word(&self, index: usize) -> u64 {
        self.words.get(index).copied().unwrap_or(0)
    }

    fn combine(&self, other: &Self, operation: impl Fn(u64, u64) -> u64) -> Self {
        let length = self.words.len().max(other.words.len());
        let words = (0..length).map(|i| operation(self.word(i), other.word(i)));
        Self::from_words(words.collect())
    }
}

impl FromStr for CpuSet {
    type Err = ListError;

    fn from_str(text: &str) -> Result<Self, ListError> {
        let text = text.trim();
        let number = |digits: &[u8]| {
            let digits = digits.trim_ascii();
            if digits.is_empty() || !digits.iter().all(u8::is_ascii_digit) {
                return Err(ListError::List(quoted(text)));
            }
            let append = |value: u32, digit: &u8| {
                Some(value * 10 + u32::from(digit - b'0')).filter(|&value| value < limits::CPUS)
            };
            digits
                .iter()
                .try_fold(0, append)
                .ok_or_else(|| ListError::TooLarge(quoted(text)))
        };
        let mut set = Self::default();
        if text.is_empty() {
            return Ok(set);
        }
        // Bytes are quicker to parse than characters, and discovery reads one list for each core.
        for item in text.as_bytes().split(|&byte| byte == b',') {
            let mut ends = item.splitn(2, |&byte| byte == b'-').map(number);
            let first = ends.next().unwrap_or(Ok(0))?;
            let last = ends.next().unwrap_or(Ok(first))?;
            if first > last {
                return Err(ListError::List(quoted(text)));
            }
            // A word at a time, so that a long list of wide ranges stays cheap.
            set.insert(last);
            for word in first / 64..=last / 64 {
                let low = first.saturating_sub(word * 64);
                let high = (last - word * 64).min(63);
                set.words[word as usize] |= (u64::MAX << low) & (u64::MAX >> (63 - high));
            }
        }
        Ok(set)
    }
}

impl fmt::Display for CpuSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&ranges(self.iter()))
    }
}

impl fmt::Debug for CpuSet {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "[{self}]")
    }
}

/// Writes ascending numbers as a list: `0-3,8`.
pub fn ranges(numbers: impl IntoIterator<Item = u32>) -> String {
    let mut runs: Vec<(u32, u32)> = Vec::new();
    for number in numbers {
        match runs.last_mut() {
            Some((_, last)) if last.checked_add(1) == Some(number) => *last = number,
            _ => runs.push((number, number)),
        }
    }
    let run = |&(first, last): &(u32, u32)| {
        if first == last {
            first.to_string()
        } else {
            format!("{first}-{last}")
        }
    };
    runs.iter().map(run).collect::<Vec<_>>().join(",")
}

impl Extend<u32> for CpuSet {
    fn extend<I: IntoIterator<Item = u32>>(&mut self, cpus: I) {
        for cpu in cpus {
            self.insert(cpu);
        }
    }
}

impl FromIterator<u32> for CpuSet {
    fn from_iter<I: IntoIterator<Item = u32>>(cpus: I) -> Self {
        let mut set = Self::default();
        set.extend(cpus);
        set
    }
}

/// The union of several sets.
impl<'a> FromIterator<&'a CpuSet> for CpuSet {
    fn from_iter<I: IntoIterator<Item = &'a CpuSet>>(sets: I) -> Self {
        let mut union = Self::default();
        for set in sets {
            union |= set;
        }
        union
    }
}

impl BitOrAssign<&CpuSet> for CpuSet {
    fn bitor_assign(&mut self, other: &CpuSet) {
        self.words
            .resize(self.words.len().max(other.words.len()), 0);
        for (word, other_word) in self.words.iter_mut().zip(&other.words) {
            *word |= other_word;
        }
    }
}

impl BitOr for &CpuSet {
    type Output = CpuSet;
    fn bitor(self, other: Self) -> CpuSet {
        self.combine(other, |a, b| a | b)
    }
}

impl BitAnd for &CpuSet {
    type Output = CpuSet;
    fn bitand(self, other: Self) -> CpuSet {
        self.combine(other, |a, b| a & b)
    }
}

impl Sub for &CpuSet {
    type Output = CpuSet;
    fn sub(self, other: Self) -> CpuSet {
        self.combine(other, |a, b| a & !b)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_cross_word_boundaries_and_pass_1024() {
        let set: CpuSet = "62-65, 2047,3\n".parse().unwrap();
        assert_eq!(set.iter().collect::<Vec<_>>(), [3, 62, 63, 64, 65, 2047]);
        assert_eq!(set.to_string(), "3,62-65,2047");
    }

    #[test]
    fn masks_read_as_in_the_cpuset_manual() {
        // The examples of cpuset(7), "Mask format".
        let mask = |text| CpuSet::from_mask(text).unwrap().to_string();
        assert_eq!(mask("00000000,000e3862"), "1,5-6,11-13,17-19");
        assert_eq!(mask("00000001,00000001,00010117"), "0-2,4,8,16,32,64");
        assert_eq!(mask("0xFE000000000000"), "49-55");
    }

    #[test]
    fn bad_lists_are_quoted() {
        for bad in ["3-1", "1,,2", "-1", "+1", "a", "1-2-3"] {
            assert_eq!(
                bad.parse::<CpuSet>(),
                Err(ListError::List(format!("{bad:?}")))
            );
        }
        let error = "0-4000000000".parse::<CpuSet>().unwrap_err();
        assert_eq!(error, ListError::TooLarge("\"0-4000000000\"".into()));
    }
}
