//! What the rules for ports need of an adapter's vital product data (VPD).
//!
//! Only root can read the file, the hardware takes its time to answer, and it holds serial numbers.
//! So it is cut down to a line of text for each fact, and that is what the cache and a capture hold.

use super::PciAddress;

/// The text in a vendor's field that marks a function that manages NVSwitches.
const SWITCH_MARK: &str = "SW_MNG";
/// Begins the line with the keyword that a NIC and its DMA function have in common.
const CARD_ID: &str = "V3 ";
/// The tags of the resources that hold a name and keywords, from the PCI specification.
const NAME_TAG: u8 = 0x82;
const KEYWORDS_TAG: u8 = 0x90;

/// The facts in one function's VPD.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Vpd {
    /// Whether the function manages NVSwitches.
    pub manages_switches: bool,
    /// What a NIC and its DMA function have in common.
    pub card: Option<String>,
}

impl Vpd {
    /// Reads the hardware's bytes, or what [`Vpd::to_text`] made of them.
    pub fn parse(bytes: &[u8]) -> Self {
        if !matches!(bytes.first(), Some(&(NAME_TAG | KEYWORDS_TAG))) {
            let text = String::from_utf8_lossy(bytes);
            let card = text.lines().find_map(|line| line.strip_prefix(CARD_ID));
            return Self {
                manages_switches: text.lines().any(|line| line == SWITCH_MARK),
                card: card.and_then(identifier),
            };
        }
        let mut vpd = Self::default();
        for (keyword, value) in keywords(bytes) {
            let value = String::from_utf8_lossy(value);
            if keyword[0] == b'V' && value.contains(SWITCH_MARK) {
                vpd.manages_switches = true;
            }
            if keyword == *b"V3" {
                vpd.card = identifier(&value);
            }
        }
        vpd
    }

    /// A line for each fact.
    pub fn to_text(&self) -> String {
        let mark = self.manages_switches.then(|| format!("{SWITCH_MARK}\n"));
        let card = self.card.as_ref().map(|id| format!("{CARD_ID}{id}\n"));
        mark.into_iter().chain(card).collect()
    }

    pub(crate) fn path(address: PciAddress) -> String {
        format!("{}/vpd", address.sysfs())
    }
}

/// If this is a function's VPD, the link that the kernel makes when it finds the function.
pub(super) fn function_of(path: &str) -> Option<&str> {
    if !path.starts_with("sys/bus/pci/") {
        return None;
    }
    path.strip_suffix("/vpd")
}

/// Firmware pads a field with spaces or NULs, and leaves an unset one as zeroes or `N/A`.
fn identifier(value: &str) -> Option<String> {
    let id: String = value.chars().filter(char::is_ascii_graphic).collect();
    (id != "N/A" && id.contains(|c| c != '0')).then_some(id)
}

/// The read-only keywords and their values, as far as the bytes go.
fn keywords(mut bytes: &[u8]) -> Vec<([u8; 2], &[u8])> {
    let mut found = Vec::new();
    while let [tag @ 0x80..=0xff, low, high, rest @ ..] = bytes {
        let length = usize::from(u16::from_le_bytes([*low, *high]));
        let mut fields;
        (fields, bytes) = rest.split_at(length.min(rest.len()));
        while let (KEYWORDS_TAG, [first, second, length, rest @ ..]) = (*tag, fields)
            && let Some((value, rest)) = rest.split_at_checked((*length).into())
        {
            found.push(([*first, *second], value));
            fields = rest;
        }
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    const CARD: &[u8] = b"\x82\x06\0SW_MNG\x90\x15\0SN\x04V3\x01xV3\x06ab12 \0RV\x02\x98\0\x78";

    #[test]
    fn only_a_keyword_counts_and_the_text_holds_nothing_else() {
        let vpd = Vpd::parse(CARD);
        assert_eq!(vpd.to_text(), "V3 ab12\n");
        assert_eq!(Vpd::parse(vpd.to_text().as_bytes()), vpd);
    }

    #[test]
    fn data_that_is_cut_anywhere_gives_the_whole_id_or_none() {
        for length in 0..CARD.len() {
            let card = Vpd::parse(&CARD[..length]).card;
            assert!(matches!(card.as_deref(), None | Some("ab12")), "{length}");
        }
    }
}
