//! Opening XML files, as editors and other systems save them.

use roxmltree::{Document, Node, ParsingOptions};

/// The deepest nesting read. Both XML parsers recurse, and a real PCI tree stays under 30.
const DEPTH: usize = 100;

/// The text, from UTF-8 or from the UTF-16 that PowerShell's `>` writes. Nothing read from these
/// files lies outside ASCII, so a stray byte in a comment or a product name does no harm.
pub fn decode(bytes: &[u8]) -> String {
    let wide = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        let units: Vec<u16> = rest.as_chunks().0.iter().copied().map(unit).collect();
        String::from_utf16_lossy(&units)
    };
    match bytes {
        [0xff, 0xfe, rest @ ..] => wide(rest, u16::from_le_bytes),
        [0xfe, 0xff, rest @ ..] => wide(rest, u16::from_be_bytes),
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8_lossy(rest).into_owned(),
    }
}

/// Parses a document whose root element has this name.
pub fn parse<'a>(text: &'a str, root: &str) -> Result<Document<'a>, String> {
    if text.contains("<!ENTITY") {
        return Err("it declares XML entities".into());
    }
    if depth(text) > DEPTH {
        return Err(format!("its elements nest more than {DEPTH} deep"));
    }
    // Pasting often leaves a blank line before the declaration, where XML allows none.
    let text = Some(text.trim_start())
        .filter(|rest| rest.starts_with("<?xml"))
        .unwrap_or(text);
    let options = ParsingOptions {
        allow_dtd: true,
        ..ParsingOptions::default()
    };
    let document = Document::parse_with_options(text, options).map_err(|error| {
        format!(
            "the XML is cut short or malformed: {}",
            error.to_string().escape_debug()
        )
    })?;
    match document.root_element().tag_name().name() {
        name if name == root => Ok(document),
        name => Err(format!("its root element is <{name:.40}>, not <{root}>")),
    }
}

/// A message about an element, after its line number.
pub fn at(element: Node, why: impl std::fmt::Display) -> String {
    format!(
        "line {}: {why}",
        element.document().text_pos_at(element.range().start).row
    )
}

/// Text that stays text inside an element or a quoted attribute.
pub fn escape(text: &str) -> String {
    let mut escaped = String::new();
    for c in text.chars() {
        match c {
            '&' => escaped.push_str("&amp;"),
            '<' => escaped.push_str("&lt;"),
            '>' => escaped.push_str("&gt;"),
            '"' => escaped.push_str("&quot;"),
            // XML has no way to write most of these.
            _ if c.is_control() || matches!(c, '\u{fffe}' | '\u{ffff}') => escaped.push(' '),
            _ => escaped.push(c),
        }
    }
    escaped
}

/// How deep the elements nest, found without recursion.
fn depth(mut text: &str) -> usize {
    let (mut depth, mut deepest) = (0usize, 0);
    while let Some((_, tag)) = text.split_once('<') {
        let opaque = [("!--", "-->"), ("![CDATA[", "]]>"), ("?", "?>")];
        if let Some(rest) = opaque.iter().find_map(|(open, close)| {
            Some(
                tag.strip_prefix(open)?
                    .split_once(close)
                    .unwrap_or_default()
                    .1,
            )
        }) {
            text = rest;
            continue;
        }
        let mut quote = None;
        let end = tag.find(|c| {
            match quote {
                None if c == '"' || c == '\'' => quote = Some(c),
                Some(open) if open == c => quote = None,
                _ => {}
            }
            // A DOCTYPE's own declarations start after its `[`.
            quote.is_none() && (c == '>' || c == '[')
        });
        let (tag, rest) = tag.split_at(end.unwrap_or(tag.len()));
        if tag.starts_with('/') {
            depth = depth.saturating_sub(1);
        } else if !tag.starts_with('!') && !tag.ends_with('/') {
            depth += 1;
        }
        deepest = deepest.max(depth);
        text = rest;
    }
    deepest
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn deep_nesting_is_refused_however_it_is_dressed() {
        for open in [
            "<a>",
            "<a b='/>'>",
            "<a><!--</a>-->",
            "<a><![CDATA[</a>]]>",
            "<a><?p </a>?>",
        ] {
            let error = parse(&open.repeat(100_000), "a").unwrap_err();
            assert!(error.contains("nest more than 100"), "{open}: {error}");
        }
        assert!(parse(&format!("<a>{}</a>", "<b/><c></c>".repeat(1000)), "a").is_ok());
    }
}
