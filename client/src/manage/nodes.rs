//! Steering a cluster.

use holdline_protocol::named::Command;

use crate::{Builder, Error};

/// Changes which nodes a cluster has. A node adds itself when it is started, and
/// [`Monitor::status`](crate::Monitor::status) lists them.
///
/// ```no_run
/// # async fn run() -> Result<(), holdline_client::Error> {
/// holdline_client::Nodes::new("tcp://127.0.0.1:7420").remove(4).await?;
/// # Ok(()) }
/// ```
pub type Nodes = Builder<ManagingNodes>;

#[derive(Clone)]
pub struct ManagingNodes;

impl Nodes {
    /// For the cluster at `urls`: one node's URL, or several separated by commas.
    pub fn new(urls: impl AsRef<str>) -> Self {
        Self::with_role(urls.as_ref(), ManagingNodes)
    }

    /// Takes the node with this number out, whether or not it is running. It takes an admin, and is
    /// refused if the reachable nodes that stay would be no majority, or fewer than two.
    ///
    /// Cancel safe, though the node may be removed all the same.
    pub async fn remove(&self, number: u16) -> Result<(), Error> {
        self.command(Command::RemoveNode(number)).await.map(drop)
    }
}
