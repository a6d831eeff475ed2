//! The lines that get a node accepted by Slurm, and its jobs near their GPUs.
//!
//! Slurm matches cores to GPUs by socket only, so on a shared node each NUMA node is declared a
//! socket. A change is offered only where the checks of `node` object to what is there, and the
//! least intrusive comes first.

mod edit;
mod effects;
mod gres_conf;
mod listing;
mod slurm_conf;

use gpu_affinity_core::sys::printable;

use super::finding::Diagnosis;
use super::node::devices::{Detected, runtime_order};
use super::node::gres::{self, Declared, Gres};
use super::node::layout::{Layout, SocketKind};
use super::node::{Host, Setup, acceptance, nearness};
use super::{hostlist, install, release};
use edit::Edit;
use effects::Capacity;
use gres_conf::Scope;
use listing::Listing;

/// How far the lines go.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Goal {
    /// Only correct what the checks object to.
    Sound,
    /// Also make small jobs wait for near cores, and keep this many for each GPU if a number is given.
    Shared(Option<u32>),
}

/// What becomes of the GPUs' lines in gres.conf.
enum GresChange<'a> {
    Keep,
    DropCores,
    List(Listing<'a>),
}

/// The lines, or why there can be none.
pub fn suggest(host: &Host, goal: Goal) -> Result<String, String> {
    let cluster = host.cluster;
    if goal != Goal::Sound && !host.is_shared() {
        let name = &cluster.name;
        return Err(format!(
            "every job gets the whole of {name}, so the plugin needs no help there"
        ));
    }
    let now = host.layout()?;
    let gres = Gres::of(host);
    let mut declared = gres::declared(&host.record);
    if declared.is_empty() {
        let count = runtime_order(host.machine).len();
        declared.push(Declared { kind: None, count });
    }
    let today = Setup::new(host, &now, &declared, &gres);
    let listing = Listing::of(&today);
    let is_confined = today.is_confined;
    let is_misnumbered = |it: &Listing| {
        !today.has_mig() && today.source_of_uuids().is_none() && !it.is_in_runtime_order(host)
    };
    let must_confine = !is_confined && listing.as_ref().is_ok_and(is_misnumbered);
    let needs_cores = goal != Goal::Sound || host.restricted_cores() > 0;
    let (layout, change) = choose(&today, listing, is_confined || must_confine, needs_cores)?;

    let scope = Scope::of(host);
    let bare = gres.without_cores();
    let mut then = Setup::new(host, &layout, &declared, &gres);
    let mut reordered = declared.clone();
    let gres_edits = match &change {
        GresChange::Keep => Vec::new(),
        GresChange::DropCores => {
            then = Setup::new(host, &layout, &declared, &bare);
            scope.drop_cores(&gres)
        }
        GresChange::List(listing) => {
            then.devices = listing.devices(host, &layout);
            reordered = listing.declared(&declared);
            scope.replace(gres::is_about_gpus, listing.lines(&today, &layout))
        }
    };
    let restricted_cores = cores_to_restrict(&then, goal)?;
    let mut edits = slurm_conf::edits(host, &now, &layout, &reordered, restricted_cores);
    if goal != Goal::Sound && !cluster.lists("JobSubmitPlugins", "lua") {
        edits.push(Edit::add_to_list(cluster, "JobSubmitPlugins", "lua"));
    }
    edits.extend(gres_edits);
    edits.extend(scope.fit_other_resources(&gres, &layout));
    if must_confine {
        edits.extend(slurm_conf::confine_devices(host));
    }

    let capacity = Capacity::of(&then, restricted_cores);
    let mut comments = limits(&today, &layout, &change);
    let is_gres_conf_enough = !must_confine && reordered == declared;
    if let GresChange::List(listing) = &change
        && goal == Goal::Sound
        && is_gres_conf_enough
    {
        comments.extend(cores_alone(&today, &layout, listing, &scope));
    }
    if edits.is_empty() {
        comments.push(format!(
            "Slurm's files need no change for {}.",
            cluster.name
        ));
    } else {
        comments.extend(how_to_apply(host, &scope));
    }
    comments.extend(effects::warnings(
        &now,
        &then,
        capacity,
        goal != Goal::Sound,
    ));
    let mut text: Vec<String> = comments.iter().map(|line| format!("# {line}")).collect();
    text.extend(edit::as_lines(cluster, edits));
    text.extend(closing(host, goal, capacity));
    Ok(text.iter().map(|line| printable(line) + "\n").collect())
}

/// The smallest change that passes the checks. `AutoDetect` is kept if any layout lets it work, since only
/// `AutoDetect` knows the links between GPUs.
fn choose<'a>(
    today: &Setup<'_, 'a>,
    listing: Result<Listing<'a>, String>,
    is_confined: bool,
    needs_cores: bool,
) -> Result<(Layout, GresChange<'a>), String> {
    let (host, now) = (today.host, today.layout);
    let passes = |layout: &Layout, gres: &Gres<'a>| {
        // Other resources' lines are mended apart from these.
        let gres = &gres.only_gpus();
        let setup = Setup {
            is_confined,
            ..Setup::new(host, layout, today.declared, gres)
        };
        !setup.findings(layout).iter().any(Diagnosis::wants_lines)
            && (!needs_cores || setup.devices.iter().any(|device| device.cores.is_some()))
    };
    let best = nearness::best_layout(host, now);
    let is_detecting = Detected::of(host, today.gres.detection).by.is_some();
    let mut layouts = vec![best.clone()];
    if is_detecting {
        let numa = nearness::true_layout(host, now, SocketKind::Numa);
        let is_possible = nearness::obstacle_to_numa_sockets(host).is_none();
        if is_possible {
            layouts.push(numa);
        }
        // Detection goes wrong where slurm.conf hides the second threads. `CPUs=` can do that instead.
        let with_threads = |layout: &Layout| {
            let threads = layout.hardware.threads;
            let mut geometry = layout.declared;
            geometry.threads = threads;
            Layout::new(host, geometry, layout.kind)
        };
        layouts = layouts
            .iter()
            .flat_map(|it| [it.clone(), with_threads(it)])
            .collect();
    }
    for layout in layouts {
        if passes(&layout, today.gres) {
            return Ok((layout, GresChange::Keep));
        }
        if is_detecting && passes(&layout, &today.gres.without_cores()) {
            return Ok((layout, GresChange::DropCores));
        }
    }
    Ok((best, GresChange::List(listing?)))
}

/// The value of `RestrictedCoresPerGPU=`. It stays as it is unless the admin names one, since a kept
/// core is idle while no job uses its GPU.
fn cores_to_restrict(then: &Setup, goal: Goal) -> Result<u32, String> {
    let (host, since) = (then.host, release::RESTRICTED_CORES);
    if host.release < since {
        if matches!(goal, Goal::Shared(Some(1..))) {
            return Err(format!("Slurm can keep cores for GPUs only from {since}"));
        }
        return Ok(host.restricted_cores());
    }
    let wanted = match goal {
        Goal::Shared(Some(count)) => count,
        _ => host.restricted_cores(),
    };
    let fits = |count: &u32| acceptance::of_restriction(then, *count).is_none();
    let most = (0..=wanted.min(then.layout.declared.cores()))
        .rfind(fits)
        .unwrap_or(0);
    match goal {
        Goal::Shared(Some(_)) if most < wanted => Err(format!(
            "at most {most} cores can be kept for each GPU here"
        )),
        _ => Ok(most),
    }
}

/// Comments on what the suggested lines cannot achieve, and on what the site loses by them.
fn limits(today: &Setup, layout: &Layout, change: &GresChange) -> Vec<String> {
    let host = today.host;
    let mut text = Vec::new();
    if host.is_shared()
        && !nearness::is_fine_enough(host, layout)
        && let Some(why) = nearness::obstacle_to_numa_sockets(host)
    {
        text.push(format!(
            "No Slurm setting can keep a job on its GPU's NUMA node here: {why}."
        ));
    }
    let way = Detected::of(host, today.gres.detection).by;
    let ends_detection =
        matches!(change, GresChange::List(_)) && listing::kept_detection(today, layout).is_none();
    if ends_detection && today.source_of_uuids().is_some() {
        text.push("Slurm refuses the cores that AutoDetect finds here, and without AutoDetect it writes numbers in place of UUIDs.".into());
    }
    if ends_detection && way.is_some_and(|way| way != "nvidia") {
        text.push(
            "Without AutoDetect, Slurm knows the links between GPUs only from Links=.".into(),
        );
    }
    text
}

/// If the suggested lines make the sockets smaller, offers a smaller change too: `Cores=` for today's sockets.
fn cores_alone(today: &Setup, then: &Layout, listing: &Listing, scope: &Scope) -> Vec<String> {
    let (host, now) = (today.host, today.layout);
    let is_worth_offering = then.declared.per_socket < now.declared.per_socket
        && now.declared.sockets > 1
        && today.devices.iter().all(|device| device.cores.is_none())
        && acceptance::of_sockets(host, now).is_none()
        && acceptance::of_list(today).is_none();
    if !is_worth_offering {
        return Vec::new();
    }
    let nodes = hostlist::compress(&scope.alike);
    let lines = listing.lines(today, now).into_iter();
    let mut text = vec![
        "The least change is Cores= alone. With these as the GPUs' lines in gres.conf, Slurm prefers a GPU's socket:".into(),
    ];
    text.extend(lines.map(|line| format!("  {}", line.for_nodes(&nodes).to_line())));
    text.push("The lines below have it prefer the GPU's NUMA node, and change more.".into());
    text
}

/// Which nodes the lines are for, and how to apply them.
fn how_to_apply(host: &Host, scope: &Scope) -> Vec<String> {
    let (name, nodes) = (&host.cluster.name, host.record.name);
    let mut text = vec![format!(
        "Apply these lines while no job runs on {nodes}, and restart slurmctld and slurmd."
    )];
    if host.cluster.is_configless() {
        text.push(
            "This node is configless: edit the controller's files, and not its copies.".into(),
        );
    }
    if scope.alike.len() + scope.unlike.len() > 1 {
        text.push(format!(
            "They assume that every one of {nodes} is built like {name}."
        ));
    }
    if !scope.unlike.is_empty() {
        let others = hostlist::compress(&scope.unlike);
        text.push(format!(
            "gres.conf has other lines for {others}, which stay. Run doctor there too."
        ));
    }
    text
}

/// The closing lines, which tell the admin of a shared node what to do next.
fn closing(host: &Host, goal: Goal, node: Capacity) -> Vec<String> {
    let Capacity {
        gpus,
        cpus,
        near_cpus,
        socket_cpus,
        threads,
        kept_cpus,
        is_sparse,
    } = node;
    if goal == Goal::Sound {
        let hint = "# Slurm prefers near cores, but takes far ones when those are busy. \
            `gpu-affinity doctor --shared` goes further.";
        // Where every socket has a GPU, `Cores=` is enough, and the script would only make jobs wait.
        let applies = host.is_shared() && is_sparse && host.restricted_cores() == 0;
        return if applies {
            vec![hint.into()]
        } else {
            Vec::new()
        };
    }
    let example = install::shared_file("examples/job_submit.lua");
    let verb = if host.cluster.lists("JobSubmitPlugins", "lua") {
        "Merge it into your own"
    } else {
        "Copy it beside slurm.conf before slurmctld restarts"
    };
    let mut text = vec![
        format!(
            "# {} makes small jobs wait for near cores.",
            example.display()
        ),
        format!("# {verb}."),
        "# job_submit.lua, in the table NODES:".into(),
    ];
    let memory = host.record.get("RealMemory");
    let memory: u64 = memory.and_then(|it| it.parse().ok()).unwrap_or(1);
    let entry = |partition: &str| {
        format!(
            "[{partition:?}] = {{ gpus = {gpus}, cpus = {cpus}, threads = {threads}, near_cpus = {near_cpus}, \
             socket_cpus = {socket_cpus}, kept_cpus = {kept_cpus}, memory = {memory} }},"
        )
    };
    let partitions = host.cluster.sharing_partitions(host.release);
    text.extend(partitions.into_iter().map(entry));
    text
}
