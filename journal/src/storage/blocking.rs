//! Keeps storage from holding up an async runtime. Storage that never waits needs no thread, which
//! makes memory quick and a simulation repeatable.

/// Runs a piece of `work` where it holds up no other task.
pub async fn run_work<T: Send + 'static>(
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

/// Starts the task that owns a journal, and so may call its storage directly.
pub fn spawn_owner(is_blocking: bool, name: &str, task: impl Future<Output = ()> + Send + 'static) {
    if !is_blocking {
        return drop(tokio::spawn(task));
    }
    let run = move || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build();
        runtime.expect("a runtime without I/O builds").block_on(task);
    };
    std::thread::Builder::new().name(name.into()).spawn(run).expect("the system starts a thread");
}
