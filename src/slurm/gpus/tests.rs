//! The expected numberings are those of Slurm's `gres.c`, `gres_gpu.c` and `gres_common.c`.

use std::fs;

use super::GpuName::{Index, Mig, Minor, Number, Others};
use super::*;

/// The minors of four boards in PCI order.
const SHUFFLED: &[u32] = &[2, 3, 0, 1];

struct Node(tempfile::TempDir);

impl Node {
    /// The board with minor 0 is a T400, and the others are A100s.
    fn new(minors: &[u32]) -> Self {
        let node = Self(tempfile::tempdir().unwrap());
        node.write("/proc/sys/kernel/hostname", "n07.example.org\n");
        for (slot, minor) in minors.iter().enumerate() {
            let model = if *minor == 0 { "NVIDIA T400" } else { "NVIDIA A100-SXM4-80GB" };
            let text = format!(
                "Model: \t\t {model}\nGPU UUID: \t GPU-a{slot}\nDevice Minor: \t {minor}\nGPU Excluded:\t No\n"
            );
            node.write(&format!("/proc/driver/nvidia/gpus/0000:{slot}b:00.0/information"), &text);
        }
        node
    }

    fn write(&self, path: &str, text: &str) -> &Self {
        let file = self.sysroot().join(path);
        fs::create_dir_all(file.parent().unwrap()).unwrap();
        fs::write(file, text).unwrap();
        self
    }

    fn configure(&self, gres: &str, gres_conf: &str) -> &Self {
        let nodes = format!("NodeName=other Gres=gpu:1\nNodeName=n[01-08] CPUs=8 Gres={gres}\n");
        self.write("/etc/slurm/slurm.conf", &nodes).write("/etc/slurm/gres.conf", gres_conf)
    }

    fn sysroot(&self) -> Sysroot {
        Sysroot::new(self.0.path())
    }

    fn prolog(&self, environment: &str) -> Result<Vec<GpuName>, String> {
        of_prolog(&variables(environment), &self.sysroot())
    }

    fn task(&self, environment: &str) -> Option<Vec<GpuName>> {
        of_task(&variables(environment), &self.sysroot())
    }
}

fn variables(environment: &str) -> Variables {
    Variables::read(environment.replace(' ', "\0").as_bytes()).unwrap()
}

fn uuid(text: &str) -> GpuName {
    GpuName::Uuid(text.into())
}

#[test]
fn the_first_two_numbers_follow_the_config() {
    let two_types =
        "Name=gpu Type=t400 File=/dev/nvidia0\nName=gpu Type=A100 File=/dev/nvidia[1-3]";
    for (gres, gres_conf, minors) in [
        ("gpu:4", "Name=gpu File=/dev/nvidia[0-3]", [0, 1]),
        ("gpu:4", "name = GPU \\\n files=\"/dev/nvidia[3,1]\" # File=/dev/nvidia0", [3, 1]),
        (
            "gpu:4",
            "NodeName=n1 Name=gpu File=/dev/nvidia0\nNodeName=n[06-09] Name=gpu File=/dev/nvidia[2-3]",
            [2, 3],
        ),
        ("gpu:2", "NodeName=n07 Name=gpu File=/dev/nvidia0\nName=gpu File=/dev/nvidia3", [3, 0]),
        (
            "gpu:4,shard:8",
            "Name=shard Count=8 File=/dev/nvidia3\nName=gpu File=/dev/nvidia[0-3]",
            [0, 1],
        ),
        ("gpu:a100:3,gpu:t400:1", two_types, [1, 2]),
        ("gpu:t400:1,gpu:a100:3", two_types, [0, 1]),
        ("gpu:4", two_types, [0, 1]),
        ("gpu:4", "AutoDetect=nvml", [2, 3]),
        ("gpu:4", "AutoDetect=nvml\nName=gpu File=/dev/nvidia[0-3]", [2, 3]),
        ("gpu:2", "AutoDetect=nvml\nName=gpu File=/dev/nvidia[1,3]", [3, 1]),
        ("gpu:3", "AutoDetect=nvml", [2, 0]),
        ("gpu:4", "AutoDetect=nvidia", [0, 1]),
        ("gpu:a100:3", "AutoDetect=nvidia", [1, 2]),
        (
            "gpu:4",
            "NodeName=n07 AutoDetect=off Name=gpu File=/dev/nvidia[0-3]\nAutoDetect=nvml",
            [0, 1],
        ),
    ] {
        let named = Node::new(SHUFFLED).configure(gres, gres_conf).prolog("SLURM_JOB_GPUS=0,1");
        assert_eq!(named, Ok(minors.map(Minor).into()), "{gres} with {gres_conf}");
    }
}

#[test]
fn the_config_is_found_where_slurmd_has_it() {
    let node = Node::new(SHUFFLED);
    node.configure("gpu:1", "Include gpus.conf");
    assert!(node.prolog("SLURM_JOB_GPUS=0").unwrap_err().starts_with("/etc/slurm/gpus.conf: "));
    node.write("/etc/slurm/gpus.conf", "include /etc/slurm/gres.conf");
    assert!(node.prolog("SLURM_JOB_GPUS=0").unwrap_err().contains("more than 256 files"));
    node.write("/etc/slurm/gpus.conf", "Name=gpu File=/dev/nvidia1");
    assert_eq!(node.prolog("SLURM_JOB_GPUS=0"), Ok(vec![Minor(1)]));
    assert_eq!(node.prolog("SLURM_JOB_GPUS=1"), Err("gres.conf has no GPU 1".into()));
    node.write("/run/slurm/conf/gres.conf", "Name=gpu File=/dev/nvidia2");
    assert_eq!(node.prolog("SLURM_JOB_GPUS=0"), Ok(vec![Minor(2)]));

    node.write("/site/gres.conf", "NodeName=alias Name=gpu File=/dev/nvidia3");
    let elsewhere = "SLURM_JOB_GPUS=0 SLURM_CONF=/site/slurm.conf SLURMD_NODENAME=alias";
    assert_eq!(node.prolog(elsewhere), Ok(vec![Minor(3)]));
    assert_eq!(node.task(elsewhere), Some(vec![Minor(2)]), "a user's path is never opened");
}

#[test]
fn without_a_config_a_number_counts_only_if_both_orders_agree() {
    assert_eq!(Node::new(&[0, 1]).prolog("SLURM_JOB_GPUS=1"), Ok(vec![Minor(1)]));
    assert_eq!(Node::new(&[]).prolog("SLURM_JOB_GPUS=1"), Ok(vec![Number(1)]));
    let node = Node::new(SHUFFLED);
    assert!(node.prolog("SLURM_JOB_GPUS=1").unwrap_err().contains("not in PCI order"));
    assert_eq!(node.prolog("SLURM_JOB_GPUS=0,1,2,3"), Ok([0, 1, 2, 3].map(Minor).into()));
    assert_eq!(
        node.prolog("SLURM_JOB_GPUS=1 CUDA_VISIBLE_DEVICES=GPU-a1"),
        Ok(vec![uuid("GPU-a1")])
    );
    assert_eq!(node.prolog("SLURM_JOB_ID=1"), Ok(Vec::new()));
    assert!(node.prolog("SLURM_JOB_GPUS=../0").unwrap_err().contains("no list of numbers"));
}

#[test]
fn a_mig_instance_is_named_by_its_uuid_or_its_files() {
    let node = Node::new(&[0, 1, 2]);
    node.write("/proc/driver/nvidia/capabilities/gpu1/mig/gi2/access", "");
    node.configure("gpu:9", "AutoDetect=nvml");
    let mixed = node.prolog("SLURM_JOB_GPUS=0,4 CUDA_VISIBLE_DEVICES=0,MIG-b7");
    assert_eq!(mixed, Ok(vec![Minor(0), uuid("MIG-b7")]));
    assert!(node.prolog("SLURM_JOB_GPUS=1").unwrap_err().contains("with MIG"));

    let table = "config 1\ngpu1/gi1/access 147\ngpu1/gi2/access 156\ngpu1/gi2/ci0/access 157\n";
    node.write("/proc/driver/nvidia-caps/mig-minors", table);
    let files = "/dev/nvidia1,/dev/nvidia-caps/nvidia-cap[156-157]";
    node.configure("gpu:2", &format!("Name=gpu MultipleFiles={files}\nName=gpu File=/dev/nvidia2"));
    let named = node.prolog("SLURM_JOB_GPUS=0,1");
    assert_eq!(named, Ok(vec![Mig { minor: 1, gpu_instance: 2 }, Minor(2)]));
}

#[test]
fn a_task_gives_only_the_gpus_that_are_certainly_its_jobs() {
    let node = Node::new(SHUFFLED);
    node.configure("gpu:4", "Name=gpu File=/dev/nvidia[0-3]");
    let step = |variables| node.task(&format!("SLURM_STEP_ID=0 SLURM_GPUS_ON_NODE=1 {variables}"));
    assert_eq!(node.task("SLURM_JOB_GPUS=1"), Some(vec![Minor(1)]));
    assert_eq!(node.task("SLURM_JOB_ID=1 SLURM_JOB_NUM_NODES=1"), Some(Vec::new()));
    assert_eq!(node.task("SLURM_JOB_ID=1"), None);
    assert_eq!(node.task("SLURM_STEP_ID=4294967290 SLURM_JOB_GPUS=1"), Some(vec![Minor(1)]));
    assert_eq!(node.task("SLURM_JOB_GPUS=1 SLURM_SHARDS_ON_NODE=2"), None);
    assert_eq!(node.task("SLURM_STEP_ID=0 SLURM_JOB_GPUS=1"), None, "a step without GPUs");
    assert_eq!(step("SLURM_STEP_GPUS=2"), Some(vec![Minor(2), Others]));
    assert_eq!(step("SLURM_STEP_GPUS=0,1,2,3"), Some([0, 1, 2, 3].map(Minor).into()));
    let on_second_node = step("SLURM_NODEID=1 SLURM_JOB_GPUS=0 SLURM_STEP_GPUS=2");
    assert_eq!(on_second_node, Some(vec![Minor(2), Others]));
    assert_eq!(step("SLURM_JOB_GPUS=1"), Some(vec![Minor(1)]), "submitted from a step");
    assert_eq!(step("SLURM_NODEID=0 SLURM_JOB_GPUS=1 SLURM_STEP_GPUS=2"), None);
}

#[test]
fn a_mapping_file_has_the_index_in_pci_order() {
    let node = Node::new(SHUFFLED);
    let file = |gpu| mapping_file(&gpu, &node.sysroot());
    let known = [Index(1), Minor(0), uuid("GPU-a3"), Mig { minor: 3, gpu_instance: 5 }];
    assert_eq!(known.map(|gpu| file(gpu).unwrap()), ["1", "2", "3", "1.5"]);
    assert_eq!([Minor(4), uuid("MIG-b7"), Others].map(file), [None, None, None]);
}
