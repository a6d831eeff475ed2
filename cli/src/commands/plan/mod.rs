//! `gpu-affinity plan`: a dry run of the plugin's planner.

mod alone;
mod args;
mod cpu_bind;
mod job;
mod job_script;
mod workers;

pub use args::Args;

use gpu_affinity_core::config::Mode;
use gpu_affinity_core::network::{self, UcxSetup};
use gpu_affinity_core::node::{GpuIndex, Node, Vendor};
use gpu_affinity_core::numbering::{VisibleGpus, own_mask};
use gpu_affinity_core::place::report::{AloneRow, FarCause};
use gpu_affinity_core::place::{PlacementContext, place};
use gpu_affinity_core::plan::{
    CommandKind, CpuBind, Locality, Note, NumaIndex, Plan, RefusalReason, local_tasks,
};
use gpu_affinity_core::sys::{Env, counted, list};
use serde_json::json;

use crate::input::process::{ARGUMENTS, network_for, own_env};
use crate::input::source::Source;
use crate::outcome::Failure;
use crate::render::tasks::print_tasks;

/// Prints where each task would run.
pub fn run(source: &Source, args: &Args) -> Result<(), Failure> {
    let site = source.site()?;
    let node = source.machine(&site, &own_env())?;
    if node.gpus.is_empty() {
        return Err(source.bad("this machine has no GPU"));
    }
    let settings = args.owner.settings(&site, args.gpu_affinity.as_ref());
    let visible = VisibleGpus::of_all(args.gpus(&node)?);
    if let Some(script) = args.job_script()? {
        if let Some(file) = &args.svg {
            let no_tasks = Plan {
                tasks: Vec::new(),
                binds_cpus: false,
                notes: Vec::new(),
            };
            crate::render::svg::write(file, &node, &args.job(&node), &no_tasks)?;
        }
        return job_script::print_sruns(&script, &settings, args.json);
    }
    let judgement = args.judge(visible.gpus.len(), &settings);
    let request = args.request(&node, &visible.gpus, judgement.handling, &settings)?;
    let network = network_for(source, &node);
    let context = PlacementContext {
        node: &node,
        network: &network,
        nic: &site.nic,
        settings: &settings,
        // The step may run on another node, and as another user.
        ucx: &UcxSetup::default,
    };
    let placed =
        place(context, request).map_err(|refusal| match (source.partial(), &refusal.reason) {
            (Some(why), RefusalReason::Unknown(_)) => {
                Failure::refused(format!("strict placement is impossible: {why}"))
            }
            (Some(why), _) => Failure::refused(format!("{refusal}\n{why}")),
            (None, _) => Failure::refused(refusal),
        })?;
    if let Some(file) = &args.svg {
        crate::render::svg::write(file, &node, &args.job(&node), &placed.plan)?;
    }

    let mut rows = placed.rows(Some(&visible), &slurms_masks(&node, &visible.gpus));
    let mut notes =
        placed.notes(|note| *note != Note::UnknownLocality || source.partial().is_none());
    notes.extend(placed.ports_down());
    if !args.command.is_empty() || judgement.sign.is_some() {
        notes.insert(0, judgement.explain(&settings));
    }
    notes.extend(source.partial().map(String::from));
    notes.extend(network::pattern_notes(&node, &site.nic));
    if ARGUMENTS.disable {
        notes.push("plugstack.conf disables the plugin, so no job is placed like this".into());
    }
    if let Some(typed) = settings.raised_from() {
        notes.push(format!(
            "this site enforces {}, in place of {typed}",
            settings.mode
        ));
    }
    match settings.mode {
        Mode::Off => {}
        Mode::Report => notes.push("report changes nothing; this is what auto would do".into()),
        _ if judgement.handling == CommandKind::Plain
            && rows.iter().any(|row| row.devices.is_none()) =>
        {
            notes.push("device numbers are unknown: nothing here tells the runtime's own order, so Slurm's variables would stay".into());
        }
        _ => {}
    }
    let machine = NumaIndex::new(&node);
    let job = args.job(&node);
    let alone = args.masks_alone(&node, &visible.gpus);
    let alone = alone.map(|masks| placed.request.tasks_on(&masks));
    // Where the plugin would not choose the CPUs, they are Slurm's.
    let is_users_binding = placed.request.cpu_bind != CpuBind::Unset;
    let is_slurms_choice = !placed.plan.binds_cpus
        && !placed.is_launcher()
        && (is_users_binding || !judgement.handling.places_tasks());
    let is_unknown = is_slurms_choice && alone.is_none();
    if is_unknown {
        for row in &mut rows {
            row.cpus = String::new();
            row.locality = Locality::Unknown.to_string();
        }
        notes.push("Slurm chooses this step's CPUs, and plan cannot foretell which".into());
    } else if is_slurms_choice && alone.as_ref() != Some(&placed.request.tasks) {
        notes.push("the step trades Slurm's cores for nearer ones of the job, and its tasks keep their pattern".into());
    }
    for (row, task) in rows.iter_mut().zip(alone.iter().flatten()) {
        let gpus = if row.gpus.is_empty() {
            &[][..]
        } else {
            &task.gpus
        };
        row.slurm_alone = Some(AloneRow {
            cpus: task.cpus.to_string(),
            locality: machine.locality(gpus, &task.cpus).to_string(),
        });
    }
    let is_counted =
        judgement.handling == CommandKind::Plain && !placed.is_launcher() && !is_unknown;
    let mut local = None;
    let mut local_alone = None;
    if is_counted {
        local = Some(placed.plan.local_tasks());
        local_alone = alone.map(|tasks| local_tasks(&machine, &tasks, &settings));
    }
    let advice = if is_unknown && judgement.handling == CommandKind::Plain {
        None
    } else {
        placed.advice(Some(&job), placed.facts(Some(&job)), settings.workers)
    };
    let cause = placed.cause(advice);
    notes.extend(placed.reason(advice));
    let workers = workers::rows(&node, &placed, &settings);

    let total = local.map(|local| {
        let alone = local_alone.map(|count| format!(", against {count} under Slurm alone"));
        format!(
            "{local} of {} local{}.\n",
            counted(rows.len(), "task"),
            alone.unwrap_or_default()
        )
    });
    let text = total.unwrap_or_default() + &workers::table(&workers);
    let fields = json!({"kind": judgement.word(), "local": local, "local_alone": local_alone,
        "cause": cause.map(FarCause::word), "workers": workers});
    print_tasks(&rows, &notes, (text, fields), args.json)
}

/// The GPU masks that Slurm sets for a step that can open only these GPUs, if gres.conf names their vendor.
fn slurms_masks(node: &Node, gpus: &[GpuIndex]) -> Env {
    let mask = |vendor| {
        let of_vendor = gpus.iter().filter(|&&gpu| node.gpu(gpu).vendor() == vendor);
        let count = of_vendor.count();
        (count > 0).then(|| (own_mask(vendor).into(), list(0..count)))
    };
    Vendor::ALL.into_iter().filter_map(mask).collect()
}
