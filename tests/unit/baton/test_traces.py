"""Traces as they are published, and as people and spreadsheets save them again."""

import json

import pytest

from baton.tools.traces import TraceError, TraceRequest, read_trace

AZURE_HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
AZURE = [TraceRequest(0, 1200, 7), TraceRequest(1.25, 30, 1500), TraceRequest(62.5, 4, 1)]
MOONCAKE_HEADER = "timestamp,input_length,output_length,hash_ids\n"
MOONCAKE = [TraceRequest(0, 1100, 5, (0, 1, 2)), TraceRequest(3, 512, 9, (0,))]
RECORDS = (
    '{"timestamp": 2000, "input_length": 1100, "output_length": 5, "hash_ids": [0, 1, 2]}\n'
    '{"timestamp": 5000, "input_length": 512, "output_length": 9, "hash_ids": [0]}\n'
)
SPLIT_RECORDS = (
    '"{""timestamp"": 2000"," ""input_length"": 1100"," ""output_length"": 5",'
    '" ""hash_ids"": [0",1, 2]}\n'
    '"{""timestamp"": 5000"," ""input_length"": 512"," ""output_length"": 9",'
    '" ""hash_ids"": [0]}",,\n,,,,,\n'
)


@pytest.fixture
def read(tmp_path):
    def read(content, **units):
        path = tmp_path / "trace.txt"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_trace(path, **units)

    return read


def azure(*times):
    sizes = ("1200,7", "30,1500", "4,1")
    return AZURE_HEADER + "".join(f'"{t}",{size}\n' for t, size in zip(times, sizes, strict=False))


CLEAN = azure("2024-03-25 23:59:00.5000000", "2024-03-25 23:59:01.75", "2024-03-26 00:00:03")


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t").lower(),
        "sep=,\nRequests, March\n\n" + CLEAN.replace("\n", ",\n,,,\n \n"),
        CLEAN.replace("1200", '"1,200"').replace("1500", "1500.00"),
        CLEAN.replace("1200", "1.200E+03"),
        "Generated Tokens;Note;timestamp ;context_tokens\n"
        '7;"two\nlines";25.03.2024 23:59:00,500;1.200\n'
        "1;;26.03.2024 00:00:03,000;4,0\n"
        "1\u00a0500;a, b;25.03.2024 23:59:01,750;30\n",
        azure("3/25/24 11:59:00.5 PM", "3/25/24 11:59:01.75 PM", "3/26/24 12:00:03 AM"),
        azure("25 Mar 2024 23:59:00.5", "25 Mar 2024 23:59:01.75", "26 Mar 2024 0:00:03"),
        azure(*(f"Monday, March 25, 2024 1:{t}" for t in ("00:00.5", "00:01.75", "01:03"))),
        azure("2024-03-25T23:59:00.5Z", "2024-03-26T01:59:01.75+02:00", "2024-03-25T19:00:03-05"),
        azure("01/02/2024 10:00:00.5", "01/02/2024 10:00:01.75", "01/02/2024 10:01:03"),
        azure("10:00:00.5", "10:00:01.75", "10:01:03"),
    ],
)
def test_an_azure_trace_reads_the_same_however_it_was_saved(read, text, caplog):
    assert read(text) == AZURE
    assert not caplog.text


@pytest.mark.parametrize(
    "text",
    [
        RECORDS,
        "\ufeffTrace of Monday\r\n\r\n" + RECORDS.replace("\n", "\r\n \r\n").upper(),
        RECORDS.replace("1100", '"1100"').replace("2000", "2000.0").replace("[0]", "[0.0]"),
        "".join('"' + line.replace('"', '""') + '"\n' for line in RECORDS.splitlines()),
        RECORDS.replace("}", ', "latency": NaN}'),
        SPLIT_RECORDS,
        SPLIT_RECORDS.replace(",", ";"),
        MOONCAKE_HEADER + '2000,1100,5,"[0, 1, 2]"\n5000,512,9,[0]\n',
        MOONCAKE_HEADER + "2000,1100,5,[0, 1, 2]\n5000,512,9,[0]\n",
        "meta," + MOONCAKE_HEADER + '"{""user"": 1}",2000,1100,5,0 1 2\n,5000,512,9,0\n',
        MOONCAKE_HEADER.replace(",", ";") + "2.000;1.100;5;0 1 2\n5.000;512;9;0\n",
        MOONCAKE_HEADER + "2.000E+03,1100,5,0 1 2\n5.000E+03,512,9,0\n",
        ",timestamp,input_length,output_length,hash_ids/0,hash_ids/10,hash_ids/2\n"
        "0,2000,1100,5,0,2.0,1\n1,5000,512,9,0,,\n",
    ],
)
def test_a_mooncake_trace_reads_the_same_however_it_was_saved(read, text):
    assert read(text) == MOONCAKE


def test_requests_at_one_time_keep_their_order_and_need_no_ids(read):
    trace = read("timestamp,input_length,output_length\n7.5,9,1\n7.5,3,1\n5,4,1\n", time_unit="ms")
    assert trace == [TraceRequest(0, 4, 1), TraceRequest(0.0025, 9, 1), TraceRequest(0.0025, 3, 1)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (azure("01/02/2024 23:59:59.5", "02/02/2024 00:00:01.5"), "line 3: .* which is the day"),
        (azure("13/02/2024 10:00:00.5", "02/14/2024 10:00:01.5"), "line 3: .* not in the order"),
        (azure("2024-02-30 10:00:00.5"), "line 2: .*day is out of range"),
        (azure("3/25/2024 23:59"), "line 2: .* has no seconds: .*hh:mm:ss.000"),
        (azure("59:00.5"), "line 2: .* only minutes and seconds"),
        (azure("15:46,7"), "line 2: .* only minutes and seconds"),
        (azure(*["2024-03-25 23:59:00"] * 2), "line 2: .* lost their seconds"),
        (azure("45376.99931"), "line 2: .* is not a date and time"),
        (azure("23:59:59.5", "00:00:01.5"), "line 3: .* has no date"),
        (azure("2024-03-25 10:00:00.5Z", "2024-03-25 10:00:01.5"), "line 3: .* time zone"),
        (CLEAN + "Total,1234,1508\n", "line 5: TIMESTAMP 'Total' is not a date"),
        (CLEAN.replace("1200", "1,200"), "line 2: 4 values under 3 column names"),
        (CLEAN.replace("1200", "1.000"), "line 2: ContextTokens '1.000' may mean 1 or 1000"),
        (CLEAN.replace("1200", "1.23E+03"), "line 2: .* may have been rounded"),
        (CLEAN.replace("1500", "2.5"), "line 3: GeneratedTokens '2.5' is not a whole number"),
        (CLEAN.replace("1500", "0"), "line 3: GeneratedTokens '0' is not a whole number"),
        (CLEAN.replace(",1500", ""), "line 3: GeneratedTokens is empty"),
        (CLEAN.replace("4,1", '4,1,"oh') + "\n", "line 4: a quotation mark is never closed"),
        (CLEAN.replace(",GeneratedTokens", ""), "line 1: there is no .*GeneratedTokens"),
        (CLEAN.replace("Tokens\n", "Tokens,input_length\n"), "line 1: both ContextTokens and"),
        (CLEAN.removeprefix(AZURE_HEADER), "names the columns"),
        (MOONCAKE_HEADER + "1.70016E+12,5,5,[0]\n", "line 2: .* may have been rounded"),
        (MOONCAKE_HEADER + "0,600,5,[0]\n", "line 2: .* has 1 ids, but .* needs 2"),
        (MOONCAKE_HEADER + '0,600,5,"[0, 1"\n', "line 2: .* cut short"),
        (MOONCAKE_HEADER + "0,600,5,[List]\n", "line 2: .* not a list of whole numbers"),
        (RECORDS[:-9], r"line 2: not a JSON object \(.*: column \d+"),
        (SPLIT_RECORDS.replace('",1,', '",1.23457E+12,'), "line 1: .* an id that has been rounded"),
        (RECORDS[9:], "line 1: not a JSON object"),
        (RECORDS.replace("5000", "NaN"), "line 2: timestamp 'NaN' is not a number"),
        (azure("2024-03-25 10:00:00.5 PST"), "line 2: .*write PST as an offset"),
        (RECORDS.replace("512", "true"), "line 2: input_length 'true' is not a whole number"),
        ("[" + RECORDS + "]", "one JSON array"),
        (CLEAN.encode("utf-16"), "line 1: not UTF-8 text"),
        (CLEAN.encode() + b"\xe9", "line 5: not UTF-8 text"),
        (AZURE_HEADER, "no requests"),
        ("", "no requests"),
    ],
)
def test_what_cannot_be_read_for_certain_is_refused_with_its_place(read, content, message):
    with pytest.raises(TraceError, match=rf"trace\.txt.*{message}"):
        read(content)


def records(*times, ids=None, **more):
    """Prompts of 40 tokens, under Mooncake's names."""
    rows = [{"timestamp": t, "input_length": 40, "output_length": 5, **more} for t in times]
    return "\n".join(json.dumps(row | ({"hash_ids": ids} if ids else {})) for row in rows)


@pytest.mark.parametrize(
    "text",
    [
        records(61.114, 61.614, ids=[7, 8, 9], chat_id=1, parent_chat_id=-1, type="text", turn=1),
        "Chat ID;Timestamp;Input length;Output length;Turn;Hash IDs\n"
        "0;0,5;40;5;1;[7, 8, 9]\n1;1;40;5;2;[7, 8, 9]\n",
    ],
)
def test_a_bailian_trace_has_seconds_and_an_id_for_16_tokens(read, text):
    assert read(text) == [TraceRequest(at, 40, 5, (7, 8, 9), 16) for at in (0, 0.5)]


@pytest.mark.parametrize(
    "text",
    [
        "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type\n"
        "1,GPT-4,0,0,0,API log\n5,ChatGPT,400,20,420,Conversation log\n"
        "9,GPT-4,70,0,70,API log\n45,ChatGPT,1000,200,1200,Conversation log\n",
        "Timestamp,Session ID,Elapsed time,Model,Request tokens,Response tokens,Total tokens\n"
        "19440110.0,a-1,43,GPT-4,400,20,420\n19440111.0,,0,GPT-4,0,0,0\n"
        "19440112.0,,0,GPT-4,9,0,9\n19440150.0,,7,GPT-4,1000,200,1200\n",
    ],
)
def test_a_burstgpt_trace_has_seconds_and_loses_its_failed_requests(read, text, caplog):
    assert read(text) == [TraceRequest(0, 400, 20), TraceRequest(40, 1000, 200)]
    assert "2 failed requests" in caplog.text


@pytest.mark.parametrize(
    ("text", "unit", "cause"),
    [
        (records(0.5, 100.5), "s", "no fractions"),
        (records(*range(101)), "s", "over 100 requests a second"),
        (records(1_700_000_000, 1_700_000_100), "s", "Unix times"),
        (records(17 * 10**17, 17 * 10**17 + 10**11), "ns", "Unix times"),
        (records(0, 100, chat_id=1), "s", "some of Qwen Bailian's columns"),
        (records(17 * 10**11, 17 * 10**11 + 10**5, chat_id=1, turn=1), "ms", "Unix times"),
        (AZURE_HEADER + "0,1,1\n100,1,1\n", "s", "not a date"),
    ],
)
def test_a_time_unit_in_doubt_is_asked_for(read, text, unit, cause):
    with pytest.raises(TraceError, match=f"{cause}.*give --trace-time-unit"):
        read(text)
    assert read(text, time_unit=unit)[-1].at == 100


def test_unix_milliseconds_are_in_no_doubt(read):
    assert read(records(1_700_000_000_000, 1_700_000_000_500))[1].at == 0.5


def test_ids_of_another_size_need_that_size_and_the_unit(read):
    text = records(0, 100, ids=[7, 8])
    with pytest.raises(TraceError, match=r"line 1: .* has 2 ids.*give --trace-block-tokens"):
        read(text)
    with pytest.raises(TraceError, match="give --trace-time-unit"):
        read(text, block_tokens=32)
    assert read(text, block_tokens=32, time_unit="s")[1] == TraceRequest(100, 40, 5, (7, 8), 32)


@pytest.mark.parametrize("units", [{"time_unit": "s"}, {"block_tokens": 16}])
def test_a_unit_that_would_be_ignored_is_refused(read, units):
    with pytest.raises(TraceError, match="has no effect"):
        read(CLEAN, **units)


def test_times_without_fractions_are_read_with_a_warning(read, caplog):
    assert [r.at for r in read(azure("2024-03-25 10:00:01", "2024-03-25 10:00:03"))] == [0, 2]
    assert "whole seconds" in caplog.text


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(TraceError, match=r"absent\.csv: No such file"):
        read_trace(tmp_path / "absent.csv")
