//! Which kind each command is. What binds and what only asks is from each program's manual.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::{Duration, Instant};

use gpu_affinity_core::config::{Settings, Spec};
use gpu_affinity_core::plan::CommandKind::{
    self, BindsItself, CpusOnly, GpuUncertain, Plain, Unread,
};
use gpu_affinity_core::script::{
    Command, CommandSigns, Disk, Entry, GpuAssignment, LIMITS, ScriptFiles, SignKind, scan,
    scan_in_time,
};
use gpu_affinity_core::slurm::finding::{hints, scan_srun, sruns_finding};
use gpu_affinity_core::slurm::srun::COMMAND_HINT;
use gpu_affinity_core::sys::Env;

use crate::{Tree, words};

fn under(spec: &str, finding: &CommandSigns) -> CommandKind {
    let settings = Settings::of(&spec.parse::<Spec>().unwrap());
    finding.judge(&settings, GpuAssignment::default()).handling
}

/// Each line is the second of a script.
#[track_caller]
fn assert_scripts(head: &str, expected: CommandKind, lines: &str) {
    let is_wrong = |line: &&str| {
        let text = format!("{head}\n{}\n", line.replace('⏎', "\n"));
        under("auto", &Tree::new(&[("w", text)]).scan(&words("./w app"))) != expected
    };
    let wrong: Vec<&str> = lines.lines().map(str::trim).filter(is_wrong).collect();
    assert!(
        wrong.is_empty(),
        "these are not {expected:?}:\n{}",
        wrong.join("\n")
    );
}

const BASH: &str = "#!/bin/bash";
const PYTHON: &str = "#!/usr/bin/env python3";

#[test]
fn a_shell_script_that_sets_cpus_binds_itself() {
    assert_scripts(
        BASH,
        BindsItself,
        r#"exec numactl -C $((4*r))-$((4*r+3)) "$@"
        /usr/bin/numactl --physcpubind=0-3 --localalloc "$@"
        numactl --membind=$((r / 2)) --cpunodebind=$(node_of $r) "$@"
        numactl -m 0 -N 0 app
        numactl -lN0 app
        numactl --membind 0 \⏎  --physcpubind 0 app
        OPTIONS="-l -C 0"⏎numactl $OPTIONS app
        numactl --localalloc ${options[@]} app
        BIND="numactl --cpunodebind=$n"⏎$BIND app
        command=(numactl)⏎command+=(-C 0)
        bind() { echo "numactl -C $1"; }
        case $r in 0) taskset -c 0-3 "$@";; esac
        taskset 0xf app
        taskset -pc 0-3 $$ >/dev/null
        hwloc-bind numa:$r -- app
        likwid-pin -c 0-3 app
        cat <<END >pin⏎it's a wrapper⏎numactl -C 0 app⏎END
        srun bash -c '⏎  cd x⏎  app' && taskset -c 0 app
        srun bash -c "python -c 'import os; os.sched_setaffinity(0, [1])'"
        export OMP_PLACES="{0:4},{4:4}"
        OMP_PLACES=$places app
        export GOMP_CPU_AFFINITY=0-3
        export KMP_AFFINITY="granularity=fine,proclist=[0,1],explicit"
        export TLLM_NUMA_AWARE_WORKER_AFFINITY=1
        torchrun --numa-binding=node train
        vllm serve model --numa-bind
        deepspeed --bind_cores_to_rank train
        namd3 +p8 +setcpuaffinity
        mpirun --bind-to core app
        mpiexec --cpu-bind list:1-8:9-16 app
        gmx_mpi mdrun -pin on
        gmx mdrun -deffnm md
        CUDA_VISIBLE_DEVICES=$r apptainer exec x.sif taskset -c $r app
        mpirun --map-by ppr:4:socket:PE=6 app
        mpirun --map-by=numa:pe=2 app
        mpirun -map-by pe-list=0,4:ordered app
        hpl.sh --cpu-affinity 0-7:8-15 --dat HPL.dat
        export NCCL_PROXY_CPUSET=0,8
        export APPTAINERENV_OMP_PLACES={0},{1}
        PRE="numactl --membind=0"⏎$PRE -C 0 app
        PRE="numactl --membind=0"⏎PRE+=" -N 0"⏎$PRE app
        command=(numactl -l)⏎command+=(-C 0)
        echo exec taskset -c $r app > w2
        echo "srun -n1 taskset -c $r app" >> commands
        printf '#!/bin/sh\nexec numactl -N 0 app\n' > w2
        debug taskset -c 0 app"#,
    );
}

#[test]
fn a_shell_script_that_only_asks_or_prints_is_plain() {
    assert_scripts(
        BASH,
        Plain,
        r#"taskset -cp $$
        echo "rank $r: $(taskset -cp $$ | cut -d: -f2)"; exec "$@"
        taskset -p $$ 2>&1 >> log
        numactl --show; numactl -H
        numactl --membind=0 "$@"
        numactl -i all app -C 3
        hwloc-bind --get
        # numactl -C 0-3 app
        app # taskset -c 0 app
        module load numactl cuda; which taskset; command -v numactl
        echo "numactl is not used"
        echo "CUDA_VISIBLE_DEVICES=$CUDA_VISIBLE_DEVICES" "ROCR_VISIBLE_DEVICES: ${ROCR_VISIBLE_DEVICES}"
        [ "$CUDA_VISIBLE_DEVICES" = 0 ] && echo CUDA_VISIBLE_DEVICES=${CUDA_VISIBLE_DEVICES:-none}
        export OMP_PLACES=cores OMP_PROC_BIND=spread KMP_AFFINITY=compact
        export OMP_PLACES=${OMP_PLACES:-threads} TLLM_NUMA_AWARE_WORKER_AFFINITY=0
        mpirun --bind-to none app
        PIN="-pin off"⏎gmx mdrun $PIN
        gmx grompp -f mdrun.mdp
        source missing.sh; ./also-missing "$@"; $UNKNOWN/x.sh
        numactl -C "$GPU_AFFINITY_CPUS" app
        CUDA_VISIBLE_DEVICES=$GPU_AFFINITY_DEVICES app
        mpirun --bind-to core gpu-affinity exec -- app
        mpirun --map-by ppr:4:node --cpu-affinity none app
        echo "try taskset -c 0-3"; echo try numactl -C 0; /bin/echo "done; see taskset -c 0"
        command -v numactl || die "numactl is missing"
        ./run_on_node.sh; run_on_node() { ssh "$@"; }; app > sched_setaffinity.log
        echo sched_setaffinity failed
        app --out mdrun_out
        OLD_OMP_PLACES=0 RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES=1 app
        PRE="numactl --membind=0-3"⏎$PRE app
        export PRE='numactl -i all'; $PRE "$@"
        numactl -m 0 $UNKNOWN/bin/app
        ./w"#,
    );
}

#[test]
fn a_shell_script_that_sets_a_gpu_mask_leaves_the_gpu_uncertain() {
    assert_scripts(
        BASH,
        GpuUncertain,
        r#"export CUDA_VISIBLE_DEVICES=$((3 - SLURM_LOCALID))
        ROCR_VISIBLE_DEVICES=$SLURM_LOCALID exec "$@"
        export CUDA_VISIBLE_DEVICES=$(echo $CUDA_VISIBLE_DEVICES | cut -d, -f$n)
        export CUDA_VISIBLE_DEVICES=${CUDA_VISIBLE_DEVICES%%,*}
        env "ZE_AFFINITY_MASK=$gpu.$tile" app
        setenv HIP_VISIBLE_DEVICES 1
        unset ROCR_VISIBLE_DEVICES
        echo export CUDA_VISIBLE_DEVICES=$SLURM_LOCALID
        cat << END > pick⏎export ROCR_VISIBLE_DEVICES=\$SLURM_LOCALID⏎END
        export APPTAINERENV_CUDA_VISIBLE_DEVICES=1"#,
    );
    assert_scripts(
        BASH,
        Unread,
        "apptainer exec --nv x.sif app\nCUDA_VISIBLE_DEVICES=1 podman run x",
    );
}

#[test]
fn a_python_program_is_read_by_its_own_rules() {
    assert_scripts(
        PYTHON,
        BindsItself,
        r#"os.sched_setaffinity(0, cpus)
        psutil.Process().cpu_affinity(cpus)
        pynvml.nvmlDeviceSetCpuAffinity(handle)
        os.execvp("numactl", ["numactl", "--membind", str(n), "-C", cpus] + sys.argv[1:])
        os.system(f"taskset -pc {cpus} {os.getpid()}")
        run(⏎"""numactl -C 0 app⏎""")
        sys.exit(subprocess.call(["taskset", "-c", cpus, "app"]))
        print(subprocess.check_output(["taskset", "-c", cpus, "app"]))
        Popen([⏎    "numactl",⏎    "--localalloc",⏎] + options)
        from os import sched_setaffinity as pin
        numa.schedule.run_on_nodes(node)
        run([sys.executable, "-m", "vllm", "--numa-bind"])
        """Usage."""⏎os.environ["OMP_PLACES"] = "{0},{1}""#,
    );
    assert_scripts(
        PYTHON,
        GpuUncertain,
        r#"os.environ["CUDA_VISIBLE_DEVICES"] = str(rank)
        os.environ.setdefault('HIP_VISIBLE_DEVICES', "0")
        env = dict(os.environ, CUDA_VISIBLE_DEVICES=gpu)
        env.update({"CUDA_VISIBLE_DEVICES": gpu})"#,
    );
    assert_scripts(
        PYTHON,
        Plain,
        r#"print(os.sched_getaffinity(0), psutil.Process().cpu_affinity())
        gpus = os.environ.get("CUDA_VISIBLE_DEVICES", "")
        if os.environ["CUDA_VISIBLE_DEVICES"] == "": exit()
        print(f"CUDA_VISIBLE_DEVICES={gpus}")
        """⏎Run as: CUDA_VISIBLE_DEVICES=0 numactl -N 0 python train.py⏎"""
        # os.sched_setaffinity(0, cpus)
        parser.add_argument("--numa-node")
        parser.add_argument(⏎    "--bind-to",⏎    help="as in taskset -c 0-3",⏎)
        logger.warning("slow: try numactl -N 0")
        taskset = load(); n = len(taskset) - 1
        import shifter
        def run_on_node(host): reset_affinity(matrix)
        os.sched_setaffinity(0, parse(os.environ["GPU_AFFINITY_CPUS"]))"#,
    );
}

#[test]
fn our_variables_count_only_where_they_feed_the_binding() {
    assert_scripts(
        BASH,
        BindsItself,
        r#"echo $GPU_AFFINITY_CPUS⏎taskset -c 0-3 app
        echo "$(printenv GPU_AFFINITY_CPUS)"; taskset -c $((4*r)) app
        taskset -c 0-3 app --cpus $GPU_AFFINITY_CPUS
        numactl --membind=$GPU_AFFINITY_NUMA -C 0-3 app
        C=$GPU_AFFINITY_CPUS⏎C=0-3⏎taskset -c $C app
        C=$(cat cpus)⏎echo "C=$GPU_AFFINITY_CPUS"⏎taskset -c $C app
        taskset -c $GPU_AFFINITY_CPUS app; taskset -c 0 monitor
        OMP_PLACES={0} app $GPU_AFFINITY_CPUS
        CUDA_VISIBLE_DEVICES=$GPU_AFFINITY_DEVICES numactl -N $r app
        taskset -c $MY_GPU_AFFINITY_CPUS app
        gpu-affinity exec -- taskset -c 0-3 app
        gpu-affinity exec app⏎taskset -c 0-3 app"#,
    );
    assert_scripts(
        BASH,
        Plain,
        r#"taskset -c ${GPU_AFFINITY_CPUS:-0-3} app
        numactl -l --physcpubind=$GPU_AFFINITY_CPUS gmx mdrun
        C=${GPU_AFFINITY_CPUS%%,*}⏎D=$C⏎taskset -pc $D $$
        C=$(echo $GPU_AFFINITY_CPUS | cut -d, -f$((r+1)))⏎taskset -c $C app
        taskset -c `first $GPU_AFFINITY_CPUS` app
        BIND="numactl -C $GPU_AFFINITY_CPUS"⏎$BIND app
        export GOMP_CPU_AFFINITY="$GPU_AFFINITY_CPUS"
        D=$GPU_AFFINITY_DEVICES; CUDA_VISIBLE_DEVICES=$D app
        export CUDA_VISIBLE_DEVICES=2,3⏎mpirun gpu-affinity exec -- app
        hpl.sh --cpu-affinity $GPU_AFFINITY_CPUS
        apptainer exec x.sif app --device $GPU_AFFINITY_DEVICES"#,
    );
    assert_scripts(
        BASH,
        GpuUncertain,
        "CUDA_VISIBLE_DEVICES=$r taskset -c $GPU_AFFINITY_CPUS app
        echo $GPU_AFFINITY_DEVICES; export CUDA_VISIBLE_DEVICES=$r",
    );
    assert_scripts(
        BASH,
        Unread,
        "echo $GPU_AFFINITY_CPUS $GPU_AFFINITY_DEVICES; apptainer run x",
    );
    assert_scripts(
        PYTHON,
        Plain,
        r#"cpus = parse(os.environ["GPU_AFFINITY_CPUS"])⏎os.sched_setaffinity(0, cpus)
        run(["taskset", "-c", os.environ["GPU_AFFINITY_CPUS"], "app"])
        os.environ["CUDA_VISIBLE_DEVICES"] = os.environ["GPU_AFFINITY_DEVICES"]"#,
    );
    assert_scripts(
        PYTHON,
        BindsItself,
        r#"print(os.environ["GPU_AFFINITY_CPUS"])⏎os.sched_setaffinity(0, {0})
        x = """⏎== GPU_AFFINITY_CPUS ==⏎"""⏎os.sched_setaffinity(0, {0})
        cpus = os.environ["GPU_AFFINITY_CPUS"]⏎cpus = {0}⏎os.sched_setaffinity(0, cpus)"#,
    );
}

const PIN: &str = "#!/bin/bash\n\nexec numactl -C 0 \"$@\"\n";

#[test]
fn scripts_are_found_as_the_shell_would_find_them() {
    let files = [
        ("pin.sh", PIN),
        ("/bin/pin", PIN),
        ("bare", "taskset -c 0 app"),
        ("sub/inner.sh", PIN),
        ("my dir/it.sh", PIN),
        ("/home/bin/mine", PIN),
        ("pkg/train.py", "os.sched_setaffinity(0, cpus)"),
        ("driver.py", "subprocess.run(['bash', 'sub/inner.sh'])"),
        ("sub/outer.sh", "exec \"$(dirname \"$0\")/inner.sh\" app"),
        ("names.sh", "DIR=/home/bin"),
        ("conf", "0-1 app\n2-3 pin app"),
        ("test", PIN),
        ("sbatch", PIN),
        ("nice", PIN),
        ("1", PIN),
        ("/bin/8gpus", PIN),
        ("run_on_node.sh", "app"),
        ("tool/__main__.py", "os.sched_setaffinity(0, cpus)"),
    ];
    for command in [
        "./pin.sh app",
        "pin app",
        "bash -euo pipefail bare",
        "env A=1 nsys profile -o out pin app",
        "mpirun -np 4 ./bare",
        "python3 -u pkg/train.py",
        "python -m pkg.train",
        "python -um pkg.train",
        "python -u -mpkg.train",
        "python -m tool",
        "torchrun --module tool",
        "env PYTHONPATH=pkg python -m train",
        "./test",
        "./sbatch app",
        "./nice app",
        "./1",
        "8gpus app",
        "bash -c './test app'",
        "bash -c bind",
        "bash -c 'cd /tmp; time calls_bind app'",
        "mpirun --oversubscribe pin --verbose app",
        "timeout -s TERM 10m bare",
        "python driver.py",
        "sub/outer.sh",
        "conf",
        "bash -c 'cd sub && ./inner.sh app'",
        "bash -lc '$SLURM_SUBMIT_DIR/sub/../pin.sh app'",
        "bash -c '~/bin/mine'",
        "bash -c 'export PATH=$HOME/bin:$PATH; mine app'",
        "bash -c '. ./names.sh; ${DIR}/mine app'",
        "bash -c 'WRAPPER=${WRAPPER:-./pin.sh}; $WRAPPER app'",
        "bash -c '\"./my dir/it.sh\" app'",
        "bash -c 'if a; then W=pin; else W=nice; fi; $W app'",
        "bash 'my dir/it.sh'",
    ] {
        assert_eq!(
            under("auto", &Tree::new(&files).scan(&words(command))),
            BindsItself,
            "{command}"
        );
    }
    for (command, expected) in [
        ("app --input data --output=run.sh", Plain),
        ("bash -c 'cd x && ./app'", Plain),
        ("bash -c 'echo pin.sh; cp pin.sh /tmp'", Plain),
        ("python -c 'print(1)'", Plain),
        ("./run_on_node.sh", Plain),
        ("timeout -s TERM 10m app", Plain),
        ("timeout --kill-after 5s --signal INT 1h app", Plain),
        ("time -o FILE app", Plain),
        (
            "/usr/bin/time -f %e env -u NAME -C dir stdbuf -o L app",
            Plain,
        ),
        ("timeout -s TERM 10m ./missing", Unread),
        ("./missing", Unread),
        ("env A=1 ./missing", Unread),
        ("bash missing", Unread),
        ("torchrun missing.py", Unread),
        ("bash", Unread),
        ("apptainer exec x.sif app", Unread),
        ("apptainer exec x.sif gpu-affinity exec app", Plain),
    ] {
        assert_eq!(
            under("auto", &Tree::new(&files).scan(&words(command))),
            expected,
            "{command}"
        );
    }
}

#[test]
fn option_values_do_not_use_the_search_up() {
    let options = String::from_iter((0..300).map(|n| format!(" --a{n} x{n} --b{n}=y{n}")));
    let path = String::from_iter((0..27).map(|n| format!("/opt/{n}:")));
    for (last, expected) in [
        ("pin app", BindsItself),
        ("-v pin app", BindsItself),
        ("app", Plain),
    ] {
        let text = format!("PATH={path}/bin\nnsys{options} {last}\n{last}");
        let tree = Tree::new(&[("w", text.as_str()), ("/bin/pin", PIN)]);
        assert_eq!(under("auto", &tree.scan(&words("./w"))), expected, "{last}");
    }
}

#[test]
fn keywords_shims_and_repeated_words_do_not_use_the_search_up() {
    let path = String::from_iter((0..27).map(|n| format!("/opt/{n}:")));
    let round = |n| format!("cd d{n}; if a; then X=v; shift; else export Y=w; b c d; fi\n");
    let text = format!(
        "PATH={path}/shims\npython\n{}",
        String::from_iter((0..30).map(round))
    );
    let manager = String::from_iter((0..LIMITS.lookups).map(|n| format!("hook{n}\n")));
    let tree = Tree::new(&[("w", text), ("/shims/python", manager)]);
    assert_eq!(tree.scan(&words("./w")), CommandSigns::default());
}

#[test]
fn signs_count_although_the_budget_or_the_time_then_runs_out() {
    let text = String::from_iter((0..LIMITS.lookups).map(|n| format!("./p{n}\n")));
    for text in [format!("{PIN}{text}"), format!("{text}{PIN}")] {
        let finding = Tree::new(&[("w", text)]).scan(&words("./w"));
        assert!(finding.get(SignKind::Unread).is_some());
        assert_eq!(under("near", &finding), BindsItself);
    }

    /// Files of which one never answers.
    struct Hanging<'a>(Tree, &'a dyn ScriptFiles);
    impl ScriptFiles for Hanging<'_> {
        fn entry(&self, path: &Path) -> Option<Entry> {
            while path.starts_with("/dead") {
                std::thread::park();
            }
            self.0.entry(path)
        }

        fn read(&self, path: &Path, bytes: usize) -> Option<Vec<u8>> {
            self.0.read(path, bytes)
        }

        fn keep(&self, so_far: &CommandSigns) {
            self.1.keep(so_far);
        }
    }
    let command = Command {
        words: &words("./w /dead/input"),
        directory: Path::new("/job"),
        env: &Env::new(),
    };
    let finding = scan_in_time(|disk| scan(command, &Hanging(Tree::new(&[("w", PIN)]), disk)));
    let why = finding.get(SignKind::Unread).map(|sign| sign.what.as_str());
    assert_eq!(why, Some("its files could not be read: no answer in 900ms"));
    assert_eq!(under("near", &finding), BindsItself);
}

#[test]
fn a_script_is_read_although_its_path_is_not_utf8() {
    let top = tempfile::tempdir().unwrap();
    let directory = top.path().join(OsStr::from_bytes(b"donn\xe9es"));
    fs::create_dir(&directory).unwrap();
    for (name, text, expected) in [
        (&b"caf\xe9.sh"[..], "true", Plain),
        (b"\xe9pingle.sh", PIN, BindsItself),
        // The search cannot tell this one from the first.
        (b"caf\xe8.sh", PIN, Unread),
    ] {
        fs::write(directory.join(OsStr::from_bytes(name)), text).unwrap();
        let command = Command {
            words: &["sh".into(), String::from_utf8_lossy(name).into()],
            directory: &directory,
            env: &Env::new(),
        };
        assert_eq!(under("auto", &scan(command, &Disk)), expected, "{name:?}");
    }
}

#[test]
fn a_script_names_the_same_line_however_it_was_saved() {
    let windows = PIN.replace('\n', "\r\n");
    let latin = [b"#!/bin/bash\n# caf\xe9\n", &PIN.as_bytes()[13..]].concat();
    for text in [
        PIN.into(),
        format!("\u{feff}{windows}").into_bytes(),
        PIN.trim_end().replace(' ', "\t ").into(),
        PIN.replace('\n', "\r").into(),
        latin,
    ] {
        let finding = Tree::new(&[("pin\x1b.sh", text)]).scan(&words("./pin\x1b.sh app"));
        let settings = Settings::default();
        assert_eq!(
            finding
                .judge(&settings, GpuAssignment::default())
                .explain(&settings),
            "the command binds itself: numactl sets CPUs (pin?.sh, line 3); it starts as under Slurm alone"
        );
    }
}

#[test]
fn near_and_strict_place_all_but_a_step_that_binds_itself() {
    for (command, auto, hard) in [
        ("numactl -C 0 app", BindsItself, BindsItself),
        ("gmx mdrun", BindsItself, Plain),
        (
            "env CUDA_VISIBLE_DEVICES=1 gmx mdrun",
            BindsItself,
            CpusOnly,
        ),
        ("env CUDA_VISIBLE_DEVICES=1 app", GpuUncertain, CpusOnly),
        ("./missing", Unread, Plain),
    ] {
        let finding = Tree::new::<&str>(&[]).scan(&words(command));
        let found = ["report", "auto", "near", "strict"].map(|mode| under(mode, &finding));
        assert_eq!(found, [auto, auto, hard, hard], "{command}");
    }
    let shared = |spec: &str, tasks, gpus| {
        let settings = Settings::of(&spec.parse::<Spec>().unwrap());
        CommandSigns::default()
            .judge(&settings, GpuAssignment::of(tasks, gpus))
            .handling
    };
    assert_eq!(shared("auto", 8, 4), GpuUncertain);
    let certain = [
        ("near", 8, 4),
        ("visible=own", 8, 4),
        ("auto", 4, 4),
        ("auto", 8, 1),
    ];
    assert_eq!(
        certain.map(|(spec, tasks, gpus)| shared(spec, tasks, gpus)),
        [Plain; 4]
    );
}

#[test]
fn the_node_believes_srun_only_about_the_command_that_it_runs() {
    let tree = Tree::new(&[
        ("sub/pin.sh", PIN),
        ("plain.conf", "0,2 app %t\n* app"),
        ("pin.conf", "0 app\n* sub/pin.sh app"),
        ("prolog", "echo export CUDA_VISIBLE_DEVICES=1"),
    ]);
    for (line, command_words, variable, expected) in [
        ("srun -n 4 --exclusive app -c 1", 3, "", Plain),
        ("srun -D sub ./pin.sh app", 2, "", BindsItself),
        ("srun --chdir=/job/sub -- ./pin.sh", 1, "", BindsItself),
        ("srun -n1 app : -n2 sub/pin.sh app", 1, "", BindsItself),
        ("srun --task-prolog=prolog app", 1, "", GpuUncertain),
        ("srun --container-image x app", 1, "", Unread),
        ("srun --some-plugins-flag sub/pin.sh app", 2, "", Unread),
        (
            "srun app",
            1,
            "SLURM_SPANK__SLURM_SPANK_OPTION_pyxis_container_image",
            Unread,
        ),
        (
            "srun --some-plugins-flag app taskset -c 0 app",
            5,
            "",
            BindsItself,
        ),
        ("srun app", 1, "OMP_PLACES", BindsItself),
        // Slurm adds the file's text to the command, as one more word.
        ("srun --multi-prog plain.conf", 2, "", Plain),
        ("srun --multi pin.conf -v", 3, "", BindsItself),
        ("srun --multi-prog missing.conf", 2, "", Unread),
    ] {
        let arguments = words(line);
        let finding = scan_srun(&arguments, Path::new("/job"), &Env::new(), &tree);
        let mut env = hints(&arguments, &Env::new(), finding);
        env.insert(variable.into(), "{0}".into());
        assert_eq!(
            under("auto", &sruns_finding(&mut env, command_words)),
            expected,
            "{line}"
        );
    }
    for mut env in [Env::new(), Env::from([(COMMAND_HINT.into(), "{".into())])] {
        assert_eq!(under("auto", &sruns_finding(&mut env, 1)), Unread);
    }
}

#[test]
fn a_programs_own_option_is_no_hint_behind_an_option_that_srun_was_not_known_to_have() {
    for (line, command_words, overlaps) in [
        ("srun --unknown-flag ./app --overlap", 2, false),
        ("srun --unknown-flag ./app --overlap --out x", 4, false),
        ("srun --overlap --unknown-flag ./app --overlap", 2, true),
        ("srun --unknown-option value --overlap ./app", 1, true),
    ] {
        let mut env = hints(&words(line), &Env::new(), CommandSigns::default());
        sruns_finding(&mut env, command_words);
        assert_eq!(
            env.contains_key("SLURM_GPU_AFFINITY_OVERLAP"),
            overlaps,
            "{line}"
        );
    }
}

#[test]
fn a_fifo_a_huge_file_and_a_chain_of_scripts_on_disk_are_unread_at_once() {
    let top = tempfile::tempdir().unwrap();
    let path = |name: &str| top.path().join(name);
    assert!(
        std::process::Command::new("mkfifo")
            .arg(path("fifo.sh"))
            .status()
            .unwrap()
            .success()
    );
    fs::write(path("huge.sh"), "#!/bin/sh\n").unwrap();
    fs::File::options()
        .write(true)
        .open(path("huge.sh"))
        .unwrap()
        .set_len(1 << 36)
        .unwrap();
    fs::write(path("loop.sh"), ". ./loop.sh; sh ./././loop.sh").unwrap();
    for link in 0..=LIMITS.depth {
        fs::write(path(&format!("{link}.sh")), format!("sh {}.sh", link + 1)).unwrap();
    }
    for (script, expected) in [
        ("fifo.sh", Unread),
        ("huge.sh", Unread),
        ("0.sh", Unread),
        ("1.sh", Plain),
        ("loop.sh", Plain),
    ] {
        let words = ["sh".into(), script.into()];
        let command = Command {
            words: &words,
            directory: top.path(),
            env: &Env::new(),
        };
        let start = Instant::now();
        assert_eq!(
            under("auto", &scan_in_time(|disk| scan(command, disk))),
            expected,
            "{script}"
        );
        assert!(start.elapsed() < Duration::from_secs(5), "{script}");
    }
}
