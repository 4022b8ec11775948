import os


def test_text(cli, lab):
    cli.write()
    assert cli("plan", "flow.py").out == (
        "A graph of 3 chats, in 2 steps.\n\nStep 1\n  a (user to bot)\n  b (user to bot)\n\n"
        "Step 2\n  c (user to bot)  <- a, b\n"
    )
    assert (lab.calls, os.listdir()) == (0, ["flow.py"])


def test_mermaid_holds_nothing_else(cli):
    cli.write("""
        print("noise")
        queue = [chat('end"]'), chat("next_one", prerequisites=['end"]'], when=bool)]
    """)
    assert cli("plan", "flow.py", "--format", "mermaid").out.splitlines() == [
        "flowchart LR",
        '    c0["end#34;#93;<br/>user to bot"]',
        '    c1["next_one<br/>user to bot"]',
        "    c0 -.-> c1",
    ]


def test_a_queue_with_no_ids_is_a_chain(cli):
    cli.write("def queue(): return [chat(None), chat(None)]")
    document = cli("plan", "flow.py", "--json").json
    assert (document["mode"], [(c["step"], c["prerequisites"]) for c in document["chats"]]) == (
        "chain",
        [(1, []), (2, [0])],
    )


def test_a_bad_queue_is_refused(cli):
    cli.write('queue = [chat("research"), chat("b", prerequisites=["reserch"])]')
    assert "Did you mean 'research'?" in cli("plan", "flow.py", code=2).err


def test_a_missing_key_is_only_a_warning(cli):
    cli.write('queue = [chat(1, recipient=agentflow.AssistantAgent("a", llm_config={"model": "gpt-4o"}))]')
    drawn = cli("plan", "flow.py")
    assert "1 (user to a)" in drawn.out and "OPENAI_API_KEY" in drawn.err
