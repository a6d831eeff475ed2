//! The value of a variable in `[nic.env]`: text with placeholders in braces.

use serde::Deserialize;
use strum::VariantNames;

use crate::sys::quoted;

/// What a template can ask for. Each gives a list.
#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::EnumString, strum::VariantNames)]
#[strum(serialize_all = "snake_case")]
pub enum Placeholder {
    /// The task's ports, or inside `{each_gpu}` that GPU's: `mlx5_0:1`.
    Ports,
    /// The devices of those ports: `mlx5_0`.
    Devices,
    /// The numbers that those devices' names end in: `0`.
    Numbers,
    /// The node's devices that serve jobs, without those of `{devices}`.
    OtherDevices,
    /// Every port of the node that serves jobs.
    NodePorts,
    /// The devices of all those ports.
    NodeDevices,
    /// Each device's number with its local ranks: `0:0,2;1:1,3`.
    RankMap,
    /// Inside `{each_gpu}`, that GPU's device number.
    Gpu,
}

/// A piece of a template.
#[derive(Debug, Clone, PartialEq, Eq)]
enum Part {
    Text(String),
    /// A placeholder's items, with commas between. If `is_quoted`, each item is in double quotes.
    List {
        placeholder: Placeholder,
        is_quoted: bool,
    },
    /// Repeated for each GPU, with commas between.
    EachGpu(Template),
}

/// A variable's value.
#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct Template(Vec<Part>);

impl TryFrom<String> for Template {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        if text.contains('\0') {
            return Err("a variable cannot hold a NUL".into());
        }
        let mut parts = Vec::new();
        // Inside `{each_gpu}`, the parts that came before it.
        let mut outer = None;
        let mut rest = text.as_str();
        // How many `{{` still wait for their `}}`.
        let mut open_braces = 0;
        while let Some(at) = rest.find(['{', '}']) {
            parts.push(Part::Text(rest[..at].into()));
            let (brace, tail) = rest[at..].split_at(1);
            rest = match (brace, tail.strip_prefix(brace)) {
                ("{", None) => {
                    let (name, tail) = tail
                        .split_once('}')
                        .ok_or("a { is not closed; write {{ for a brace")?;
                    match (name, outer.take()) {
                        ("each_gpu", None) => outer = Some(std::mem::take(&mut parts)),
                        ("each_gpu", Some(_)) => return Err("{each_gpu} is inside another".into()),
                        ("end", Some(before)) => {
                            let inner = std::mem::replace(&mut parts, before);
                            parts.push(Part::EachGpu(Self(inner)));
                        }
                        ("end" | "gpu" | "gpu:quoted", None) => {
                            return Err(format!("{{{name}}} needs an {{each_gpu}} before it"));
                        }
                        (_, before) => {
                            outer = before;
                            parts.push(list(name)?);
                        }
                    }
                    tail
                }
                (_, doubled) => {
                    parts.push(Part::Text(brace.into()));
                    match doubled {
                        Some(after) if brace == "{" => {
                            open_braces += 1;
                            after
                        }
                        Some(after) if open_braces > 0 => {
                            open_braces -= 1;
                            after
                        }
                        _ => tail,
                    }
                }
            };
        }
        parts.push(Part::Text(rest.into()));
        match outer {
            Some(_) => Err("{each_gpu} has no {end}".into()),
            None => Ok(Self(parts)),
        }
    }
}

fn list(name: &str) -> Result<Part, String> {
    let bare = name.strip_suffix(":quoted");
    let placeholder = bare.unwrap_or(name).parse().map_err(|_| {
        let known = Placeholder::VARIANTS.join(", ");
        let name = quoted(name);
        format!(
            "unknown placeholder {name}; there are: {known}, each_gpu, end. Write {{{{ for a brace"
        )
    })?;
    Ok(Part::List {
        placeholder,
        is_quoted: bare.is_some(),
    })
}

impl Template {
    /// Whether it has no placeholder.
    pub(super) fn is_fixed(&self) -> bool {
        self.0.iter().all(|part| matches!(part, Part::Text(_)))
    }

    /// Whether its value is the same whichever GPU a task uses.
    pub(super) fn is_node_wide(&self) -> bool {
        use Placeholder::{NodeDevices, NodePorts};
        let is_shared = |placeholder: &Placeholder| matches!(placeholder, NodePorts | NodeDevices);
        let is_own =
            |part: &Part| matches!(part, Part::List { placeholder, .. } if !is_shared(placeholder));
        !self.0.iter().any(is_own)
    }

    /// The value for a task that sees `gpus` GPUs. `items` gives a placeholder's items, and inside `{each_gpu}`
    /// is told which GPU is meant. `None` if the template has `{each_gpu}` and the task sees no GPU.
    pub fn fill(
        &self,
        gpus: usize,
        items: &dyn Fn(Placeholder, Option<usize>) -> Vec<String>,
    ) -> Option<String> {
        let part = |part: &Part| match part {
            Part::Text(text) => Some(text.clone()),
            &Part::List {
                placeholder,
                is_quoted,
            } => {
                let quote = |item: String| {
                    if is_quoted {
                        serde_json::Value::from(item).to_string()
                    } else {
                        item
                    }
                };
                let items = items(placeholder, None).into_iter().map(quote);
                Some(Vec::from_iter(items).join(","))
            }
            Part::EachGpu(_) if gpus == 0 => None,
            Part::EachGpu(inner) => {
                let each = (0..gpus).map(|gpu| inner.fill(0, &|it, _| items(it, Some(gpu))));
                let each = each.collect::<Option<Vec<String>>>()?;
                Some(each.join(","))
            }
        };
        self.0.iter().map(part).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn filled(text: &str) -> Result<String, String> {
        let items = |placeholder, gpu: Option<usize>| match placeholder {
            Placeholder::Gpu => vec![gpu.unwrap().to_string()],
            _ => vec![format!("a{}", gpu.unwrap_or(9)), "b".into()],
        };
        Ok(Template::try_from(text.to_owned())?
            .fill(2, &items)
            .unwrap())
    }

    #[test]
    fn braces_lists_and_repeats_are_written_out() {
        for (text, expected) in [
            ("={devices}", "=a9,b"),
            ("{{{devices:quoted}}}", r#"{"a9","b"}"#),
            ("{{{{}}}}", "{{}}"),
            ("x}}y}", "x}}y}"),
            ("[{each_gpu}{gpu}={devices}{end}]", "[0=a0,b,1=a1,b]"),
        ] {
            assert_eq!(filled(text).unwrap(), expected);
        }
    }

    #[test]
    fn a_mistake_is_named() {
        for (text, expected) in [
            (r#"{"0":"{devices}"}"#, "Write {{ for a brace"),
            ("{devices", "not closed"),
            ("{gpu}", "needs an {each_gpu}"),
            ("{each_gpu}{gpu}", "has no {end}"),
            ("{each_gpu}{each_gpu}{end}{end}", "inside another"),
        ] {
            let error = filled(text).unwrap_err();
            assert!(error.contains(expected), "{text}: {error}");
        }
    }
}
