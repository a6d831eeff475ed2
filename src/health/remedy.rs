//! How to stop translation on this CPU and distribution, in commands that can be pasted.

use super::finding::NodeRepair;
use super::{Distribution, Evidence, Platform};

/// Advises pass-through before turning the IOMMU off. Pass-through keeps interrupt remapping, without
/// which x2APIC is off.
pub(super) fn passthrough(evidence: &Evidence) -> NodeRepair {
    // AMD's IOMMU is on whenever the firmware offers it: `amd_iommu=on` is not an option.
    let (on, off) = match evidence.platform {
        Platform::Amd => ("iommu=pt", "amd_iommu=off"),
        Platform::Intel => ("intel_iommu=on iommu=pt", "intel_iommu=off"),
        _ => ("iommu=pt", "amd_iommu=off intel_iommu=off"),
    };
    const CAP: &str = "can cap the host at 255 CPUs";
    if evidence.passthrough_asked {
        return NodeRepair::new(
            format!("iommu=pt is set but not in force; undo what overrides it, or boot with {off}"),
            format!(
                "The kernel command line already asks for pass-through (iommu=pt), and is overridden. \
                 Look for a script that writes /sys/kernel/iommu_groups/*/type, and for firmware that \
                 marks the slots external-facing.\n\
                 Failing that, turn the IOMMU off, which {CAP}. As root, then reboot:\n{}",
                commands(evidence.distribution, off)
            ),
        );
    }
    NodeRepair::new(
        "boot with iommu=pt",
        format!(
            "Boot with {on}. As root, then reboot:\n{}\nTurning the IOMMU off ({off}) also works, but {CAP}.",
            commands(evidence.distribution, on)
        ),
    )
}

/// For a node that may well be fine as it is.
pub(super) fn if_jobs_hang(evidence: &Evidence) -> NodeRepair {
    with_preface("Act only if multi-GPU jobs hang.", evidence)
}

/// For a node that could not be judged.
pub(super) fn if_confirmed(evidence: &Evidence) -> NodeRepair {
    let first = "Run gpu-affinity check on the node as root, outside any job. Pass-through settles it either way.";
    with_preface(first, evidence)
}

/// The pass-through remedy, with this sentence before it.
fn with_preface(sentence: &str, evidence: &Evidence) -> NodeRepair {
    let NodeRepair { brief, full } = passthrough(evidence);
    NodeRepair::new(brief, format!("{sentence} {full}"))
}

/// Each command keeps the existing arguments and puts the new ones last, where they win.
fn commands(distribution: Option<Distribution>, arguments: &str) -> String {
    const LINE: &str = "GRUB_CMDLINE_LINUX_DEFAULT";
    match distribution {
        // A drop-in that sorts last, because cloud images overwrite the variable in their own.
        Some(Distribution::Debian) => format!(
            "    mkdir -p /etc/default/grub.d && echo '{LINE}=\"${LINE} {arguments}\"' \
             >> /etc/default/grub.d/zz-iommu.cfg && update-grub"
        ),
        Some(Distribution::Rhel) => format!("    grubby --update-kernel=ALL --args='{arguments}'"),
        // In place, because YaST reads this file without a shell.
        Some(Distribution::Suse) => format!(
            "    sed -i.bak '/^{LINE}=/s/[\\x22\\x27]\\s*$/ {arguments}&/' /etc/default/grub \
             && grep '^{LINE}=.*{arguments}' /etc/default/grub \
             && grub2-mkconfig -o /boot/grub2/grub.cfg"
        ),
        None => [
            ("Debian or Ubuntu", Distribution::Debian),
            ("RHEL", Distribution::Rhel),
            ("SUSE", Distribution::Suse),
        ]
        .map(|(name, it)| format!("On {name}:\n{}", commands(Some(it), arguments)))
        .join("\n"),
    }
}
