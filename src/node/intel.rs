//! Intel's discrete GPUs and their tiles.

use std::collections::BTreeSet;

use super::files::{self, Files};
use super::gpu::Found;
use super::{Driver, PciAddress, RenderMinor};

/// Where Intel CPUs have their on-die graphics.
pub(super) const INTEGRATED: PciAddress = PciAddress {
    domain: 0,
    bus: 0,
    device: 2,
    function: 0,
};

pub(super) fn discover(files: &dyn Files, bound: BTreeSet<PciAddress>) -> Vec<Found> {
    let mut found = Vec::new();
    for address in bound.into_iter().filter(|&address| address != INTEGRATED) {
        let entries = |directory: &str, prefix| {
            let names = files
                .list(&format!("{}{directory}", address.sysfs()))
                .unwrap_or_default();
            files::numbered(&names, prefix)
        };
        let render = entries("/drm", "renderD").first().copied().map(RenderMinor);
        // xe lists the tiles; i915 lists one GT for each.
        let tiles = match (entries("", "tile").len(), entries("/drm", "card").first()) {
            (0, Some(card)) => entries(&format!("/drm/card{card}/gt"), "gt").len(),
            (tiles, _) => tiles,
        };
        let tile = |tile| (address, (tiles > 1).then_some(tile), Driver::Intel(render));
        found.extend((0..tiles.max(1) as u32).map(tile));
    }
    found
}
