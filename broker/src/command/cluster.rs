//! The flags and the config of a node in a cluster.

use std::path::PathBuf;

use anyhow::{Context, bail};
use holdline_broker::{Cluster, ClusterKey, Config, NodeAddresses};

use crate::config_file::ConfigFile;
use crate::config_values::Text;

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Cluster")]
pub struct ClusterFlags {
    /// Which node of the cluster this is
    #[arg(long, value_name = "NUMBER", env = "HOLDLINE_NODE")]
    node: Option<u16>,

    /// Where the nodes reach each other: 1=HOST:PORT,2=HOST:PORT,3=HOST:PORT
    #[arg(long, value_name = "NODES", env = "HOLDLINE_CLUSTER", global = true)]
    pub cluster: Option<NodeAddresses>,

    /// The cluster.pem that `init` writes, which secures the links between nodes
    #[arg(long, value_name = "FILE", env = "HOLDLINE_CLUSTER_KEY")]
    cluster_key: Option<PathBuf>,

    /// Where to take the other nodes' links, if not at this node's own address, as behind NAT
    #[arg(long, value_name = "HOST:PORT", env = "HOLDLINE_CLUSTER_LISTEN")]
    cluster_listen: Option<String>,

    /// A URL that clients are to learn for this node, in place of its listener's; may be repeated
    #[arg(long, value_name = "URL", env = "HOLDLINE_ADVERTISE", value_delimiter = ',')]
    advertise: Vec<String>,

    /// Run a node's log as a single broker's, when the other nodes are gone for good
    #[arg(long)]
    leave_cluster: bool,
}

impl ClusterFlags {
    pub fn apply_to(&self, config: Config, file: &ConfigFile) -> anyhow::Result<Config> {
        let nodes = self.cluster.clone().or(file.cluster.as_ref().map(|Text(nodes)| nodes.clone()));
        let mut cluster = match (self.node.or(file.node), nodes) {
            _ if self.leave_cluster => return Ok(config.leave_cluster()),
            (Some(number), Some(nodes)) => Cluster::new(number, nodes)?,
            (None, None) => return Ok(config),
            (None, Some(nodes)) => bail!("say which node of {nodes} this is, with --node"),
            (Some(_), None) => bail!("--node needs the addresses of all nodes, with --cluster"),
        };
        if let Some(path) = self.cluster_key.as_ref().or(file.cluster_key.as_ref()) {
            cluster = cluster.key(ClusterKey::read(path).context("cannot use the cluster key")?);
        }
        if let Some(address) = self.cluster_listen.as_ref().or(file.cluster_listen.as_ref()) {
            cluster = cluster.listen(address)?;
        }
        let urls = if self.advertise.is_empty() { &file.advertise } else { &self.advertise };
        Ok(config.cluster(urls.iter().try_fold(cluster, |cluster, url| cluster.advertise(url))?))
    }
}
