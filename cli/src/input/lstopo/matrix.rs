//! An export's tables with a value for each pair of objects: NUMA distances and NVLink bandwidths.

use std::collections::HashMap;

use gpu_affinity_core::sys::quoted;
use roxmltree::Node as Element;

use super::object::{ObjectType, Topology};
use crate::input::xml;

/// A square table.
#[derive(Default)]
pub(super) struct Matrix {
    /// Each row's object: a NUMA node's number, or any other object's `gp_index`.
    pub keys: Vec<u64>,
    rows: HashMap<u64, usize>,
    values: Vec<u64>,
}

impl Matrix {
    /// The firmware's distances between NUMA nodes. Empty if the export has none.
    pub fn numa_distances(topology: &Topology) -> Result<Self, String> {
        if topology.version < 2 {
            return Self::of_version_1(topology);
        }
        let mut tables = xml::children(topology.element, "distances2").filter(|table| {
            table.attribute("type") == Some("NUMANode")
                && table.attribute("indexing") == Some("os")
                && table.attribute("name").unwrap_or("NUMALatency") == "NUMALatency"
        });
        tables.next().map_or(Ok(Self::default()), Self::read)
    }

    /// The table of this name. Empty if the export has none.
    pub fn named(topology: &Topology, name: &str) -> Result<Self, String> {
        let mut tables = topology.element.children().filter(|table| {
            table.tag_name().name().starts_with("distances2")
                && table.attribute("name") == Some(name)
        });
        tables.next().map_or(Ok(Self::default()), Self::read)
    }

    pub fn between(&self, from: u64, to: u64) -> Option<u64> {
        Some(self.values[self.rows.get(&from)? * self.keys.len() + self.rows.get(&to)?])
    }

    fn read(table: Element) -> Result<Self, String> {
        let numbers = |tag| {
            let texts = xml::children(table, tag).flat_map(|list| list.children());
            let words = texts
                .filter(Element::is_text)
                .flat_map(|text| text.text().unwrap_or("").split_whitespace());
            // A table of mixed objects writes the type first, as in `OSDev:802`.
            words
                .map(|word| parse(table, word.rsplit(':').next().unwrap_or(word)))
                .collect::<Result<_, _>>()
        };
        Self::new(table, numbers("indexes")?, numbers("u64values")?)
    }

    /// In version 1 the table belongs to the root object, lists the NUMA nodes in the file's order, and holds
    /// multiples of a base value.
    fn of_version_1(topology: &Topology) -> Result<Self, String> {
        let nodes = topology.of_kind(ObjectType::NumaNode);
        let keys: Vec<u64> = nodes.filter_map(|node| node.number("os_index")).collect();
        let size = keys.len().to_string();
        let mut tables = xml::children(topology.root().element(), "distances");
        let Some(table) = tables.find(|table| table.attribute("nbobjs") == Some(&size)) else {
            return Ok(Self::default());
        };
        let base: f32 = parse(table, xml::attribute(table, "latency_base")?)?;
        let value = |cell| Ok(base * parse::<f32>(cell, xml::attribute(cell, "value")?)?);
        let values = xml::children(table, "latency").map(value);
        let values = values.collect::<Result<Vec<f32>, String>>()?;
        // Like hwloc, keep three digits of distances that are not whole numbers.
        let whole = |value: &f32| (value - value.round()).abs() <= 0.001;
        let all_are_whole = values.iter().all(whole);
        let integer = |value: f32| {
            if all_are_whole {
                value.round() as u64
            } else {
                (value * 1000.0) as u64
            }
        };
        Self::new(table, keys, values.into_iter().map(integer).collect())
    }

    fn new(table: Element, keys: Vec<u64>, values: Vec<u64>) -> Result<Self, String> {
        let rows: HashMap<u64, usize> = keys.iter().copied().zip(0..).collect();
        let (size, cells) = (rows.len(), values.len());
        if keys.len() == size && size * size == cells {
            Ok(Self { keys, rows, values })
        } else {
            Err(xml::at(
                table,
                format!("this table has {cells} values for {size} objects"),
            ))
        }
    }
}

fn parse<T: std::str::FromStr>(element: Element, word: &str) -> Result<T, String> {
    word.parse()
        .map_err(|_| xml::at(element, format!("{} is not a number", quoted(word))))
}
