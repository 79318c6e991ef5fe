//! This example runs two turns of one conversation. The second turn finds the file and the Python
//! variable that the first left. If a model is given, it also delegates a task.
//!
//! ```sh
//! cargo build && cargo run -p weir-delegate --example two_turns -- target/debug/weir [BASE_URL MODEL]
//! ```

use std::sync::Arc;

use weir_delegate::{Api, Config, Delegator, Limits, Local, ModelConfig, Task};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut arguments = std::env::args().skip(1);
    let weir_binary = arguments
        .next()
        .ok_or("usage: two_turns WEIR [BASE_URL MODEL]")?;
    let model = match (arguments.next(), arguments.next()) {
        (Some(url), Some(name)) => Some(ModelConfig {
            api: Api::OpenAi,
            base_url: Some(url),
            name,
            api_key: None,
        }),
        _ => None,
    };
    let has_model = model.is_some();

    let state_dir = tempfile::tempdir()?;
    let sandboxes = Arc::new(Local::new(weir_binary.into(), state_dir.path()));
    let config = Config {
        model,
        ..Config::default()
    };
    let delegator =
        Delegator::open(config, &Limits::default(), state_dir.path(), sandboxes).await?;
    let conversation = delegator.conversation("ann", "sales")?;

    // The first turn creates the sandbox, and suspends it when it ends.
    let turn = conversation.begin().await?;
    turn.write_file("sales.txt", b"3 4 5", Some("sales by day"))
        .await?;
    turn.run_python("sales = [int(n) for n in open('sales.txt').read().split()]")
        .await?;
    turn.end().await?;
    println!("{}", conversation.digest().await?.unwrap_or_default());

    // The second turn resumes it, with the interpreter's variables intact.
    let turn = conversation.begin().await?;
    println!("total: {}", turn.run_python("sum(sales)").await?.text);
    if has_model {
        match turn
            .delegate(&Task::new("What were the mean sales?"), &|progress| {
                eprintln!("{progress}")
            })
            .await
        {
            Ok(answer) => println!("{answer}"),
            Err(error) => eprintln!("{error}"),
        }
    }
    turn.end().await?;

    delegator.threads().remove("ann", "sales").await?;
    delegator.close().await;
    Ok(())
}
