//! The `[prolog]` table.

pub use crate::health::{Action, PrologSettings};

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Site;
    use crate::health::{Check, Level};

    #[test]
    fn a_level_replaces_only_its_own_check() {
        let site = Site::parse("[prolog.levels]\nacs-redirect = \"refuse\"\n").unwrap();
        assert_eq!(site.prolog.level(Check::AcsRedirect), Level::Refuse);
        assert_eq!(site.prolog.level(Check::IommuFaults), Level::Warn);
        assert_eq!(site.prolog.action, Action::Refuse);
    }

    #[test]
    fn every_check_is_set_by_the_name_that_it_prints_and_the_manual_gives() {
        let set = |name: &str| Site::parse(&format!("prolog.levels.{name} = 'off'"));
        let error = set("x").unwrap_err();
        let names: Vec<&str> = error.split('`').skip(3).step_by(2).collect();
        assert!(names.contains(&"iommu-peers"), "{error}");
        for name in names {
            let (check, _) = set(name).unwrap().prolog.levels.pop_first().unwrap();
            assert_eq!(check.to_string(), name);
            let manual = include_str!("../../docs/prolog.md");
            assert!(manual.contains(&format!("| `{name}` |")), "{name}");
        }
    }

    #[test]
    fn a_misspelt_word_names_its_line_and_the_valid_words() {
        for (text, valid) in [
            ("[prolog]\naction = \"repotr\"\n", "report"),
            ("[prolog.levels]\niommu-peer = \"warn\"\n", "iommu-peers"),
            ("[prolog.levels]\niommu-peers = \"fail\"\n", "refuse"),
        ] {
            let error = Site::parse(text).unwrap_err();
            assert!(error.starts_with("line 2: "), "{error}");
            assert!(error.contains(valid), "{error}");
        }
    }
}
