//! Checks an export, and rewrites it in the only style that hwloc's built-in parser reads: without
//! a byte order mark, carriage returns, comments or single quotes.

use gpu_affinity_core::limits::quoted;
use gpu_affinity_core::node::PciAddress;
use roxmltree::Node;

use crate::xml;

pub(super) fn for_hwloc(text: &str) -> Result<String, String> {
    let document = xml::parse(text, "topology")
        .map_err(|why| format!("not a capture or an lstopo export: {why}"))?;
    let root = document.root_element();
    check_version(root.attribute("version").unwrap_or("1.0"))?;
    if !root
        .descendants()
        .any(|object| object.attribute("type") == Some("PU"))
    {
        return Err("it lists no cores, so no task can be placed; export the whole machine with `lstopo --whole-io FILE.xml`".into());
    }
    root.descendants().try_for_each(check_domain)?;
    let mut plain = "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n".to_owned();
    write(root, &mut plain);
    Ok(plain)
}

fn check_version(version: &str) -> Result<(), String> {
    let major = version
        .split('.')
        .next()
        .and_then(|major| major.parse::<usize>().ok());
    let major =
        major.ok_or_else(|| format!("its version, {}, is not a number", quoted(version)))?;
    let installed = hwlocality::hwloc_api_version() >> 16;
    match major <= installed {
        true => Ok(()),
        false => Err(format!(
            "its XML version, {major}, is too new for the installed hwloc {installed}; export it with `lstopo --export-xml-flags v{installed}`"
        )),
    }
}

/// hwloc 2 drops a device in a wider domain, and every GPU after it would get a wrong number.
fn check_domain(object: Node) -> Result<(), String> {
    let address = object
        .attribute("pci_busid")
        .and_then(|text| text.parse::<PciAddress>().ok());
    let class = object.attribute("pci_type").unwrap_or("");
    let matters = ["02", "03", "12"]
        .iter()
        .any(|network_or_gpu| class.starts_with(network_or_gpu));
    match address.filter(|address| matters && address.domain > 0xffff) {
        Some(address) => Err(format!(
            "hwloc cannot read the PCI domain of {address}; use `gpu-affinity capture` on that machine"
        )),
        None => Ok(()),
    }
}

fn write(element: Node, out: &mut String) {
    let name = element.tag_name().name();
    *out += &format!("<{name}");
    // hwloc applies an object's other attributes according to the type that it has read so far.
    let (kind, others): (Vec<_>, Vec<_>) = element
        .attributes()
        .partition(|attribute| attribute.name() == "type");
    for attribute in kind.iter().chain(&others) {
        *out += &format!(
            " {}=\"{}\"",
            attribute.name(),
            xml::escape(attribute.value())
        );
    }
    if !element.has_children() {
        return out.push_str("/>\n");
    }
    out.push('>');
    for child in element.children() {
        if child.is_element() {
            write(child, out);
        } else if child.is_text() {
            *out += &xml::escape(child.text().unwrap_or(""));
        }
    }
    *out += &format!("</{name}>\n");
}
