//! Keeps storage from holding up the runtime.

/// Runs `work` where it holds up no other task. Storage that never waits needs no thread.
pub(crate) async fn run_storage_work<T: Send + 'static>(
    is_blocking: bool,
    work: impl FnOnce() -> T + Send + 'static,
) -> T {
    if !is_blocking {
        return work();
    }
    match tokio::task::spawn_blocking(work).await {
        Ok(result) => result,
        Err(error) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
        // The runtime is shutting down, and is about to drop this task too.
        Err(_) => std::future::pending().await,
    }
}
