//! Two turns of one conversation. The second finds the first's file and variable, and delegates if given a model:
//!
//! ```sh
//! cargo build && cargo run -p weir-delegate --example two_turns -- target/debug/weir [BASE_URL MODEL]
//! ```

use std::sync::Arc;

use weir_delegate::{Api, Config, Delegator, Limits, Local, ModelConfig, Task};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut arguments = std::env::args().skip(1);
    let weir = arguments.next().ok_or("usage: two_turns WEIR [BASE_URL MODEL]")?;
    let model = arguments.next().zip(arguments.next());
    let model = model.map(|(url, name)| ModelConfig { api: Api::OpenAi, base_url: Some(url), name, api_key: None });
    let (state, delegates) = (tempfile::tempdir()?, model.is_some());

    let (config, sandboxes) = (Config { model, ..Config::default() }, Arc::new(Local::new(weir.into(), state.path())));
    let delegator = Delegator::open(config, &Limits::default(), state.path(), sandboxes).await?;
    let conversation = delegator.conversation("ann", "sales")?;

    let turn = conversation.begin().await?;
    turn.write_file("sales.txt", b"3 4 5", Some("sales by day")).await?;
    turn.run_python("sales = [int(n) for n in open('sales.txt').read().split()]").await?;
    turn.end().await?;
    println!("{}", conversation.digest().await?.unwrap_or_default());

    let turn = conversation.begin().await?;
    println!("total: {}", turn.run_python("sum(sales)").await?.text);
    if delegates {
        match turn.delegate(&Task::new("What were the mean sales?"), &|progress| eprintln!("{progress}")).await {
            Ok(answer) => println!("{answer}"),
            Err(error) => eprintln!("{error}"),
        }
    }
    turn.end().await?;

    delegator.threads().remove("ann", "sales").await?;
    delegator.close().await;
    Ok(())
}
