//! `sample=`: which jobs get the site's mode.

use std::str::FromStr;

/// 100%, in hundredths of a percent.
const WHOLE: u64 = 10_000;

/// A fraction of all jobs, in hundredths of a percent.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Sample(u64);

impl Sample {
    /// Whether the job with this id is in the sample. A larger sample includes every job of a smaller one.
    pub fn takes(self, job: u32) -> bool {
        scramble(job) % WHOLE < self.0
    }
}

/// SplitMix64's output for this seed, so that evenly spaced job ids are sampled fairly. This function must
/// never change, since the nodes of one job may have different releases of the plugin.
fn scramble(job: u32) -> u64 {
    let mut bits = u64::from(job).wrapping_add(0x9e37_79b9_7f4a_7c15);
    bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ (bits >> 31)
}

impl FromStr for Sample {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.strip_suffix('%').map(str::parse::<f64>) {
            Some(Ok(percent @ 0.0..=100.0)) => Ok(Self((percent * 100.0).round() as u64)),
            _ => Err("give a share from 0% to 100%, such as 10%"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sample(text: &str) -> Sample {
        text.parse().unwrap()
    }

    #[test]
    fn a_tenth_is_taken_of_consecutive_ids_and_of_every_tenth_id() {
        for first in [1, 7, 1_000_000, 67_000_000] {
            for step in [1, 10] {
                let ids = (first..).step_by(step).take(10_000);
                let taken = ids.filter(|&id| sample("10%").takes(id)).count();
                assert!(
                    (800..=1200).contains(&taken),
                    "{taken} from {first} by {step}"
                );
            }
        }
    }

    #[test]
    fn a_job_stays_in_the_sample_as_it_grows() {
        let shares = ["0%", "0.5%", "10%", "20%", "100%"].map(sample);
        for job in 1..=10_000 {
            let taken = shares.map(|share| share.takes(job));
            assert!(!taken[0] && taken.is_sorted() && taken[4], "{job}");
        }
    }

    #[test]
    fn the_draw_is_splitmix64s_published_one() {
        assert_eq!(scramble(1_234_567), 6_457_827_717_110_365_317);
    }

    #[test]
    fn a_share_needs_its_sign_and_its_range() {
        for wrong in ["10", "0.1", "101%", "-1%", "NaN%", "%"] {
            assert!(wrong.parse::<Sample>().is_err(), "{wrong}");
        }
    }
}
