"""Synthetic rows in the file names and formats of each benchmark dataset."""

import random
from pathlib import Path

ROW_COUNT = 120
ALIMAMA_TEST_START = 1494518400  # 12 May 2017, 00:00 in Beijing
AVAZU_HEADER = (
    "id,click,hour,C1,banner_pos,site_id,site_domain,site_category,app_id,app_domain,app_category,"
    "device_id,device_ip,device_model,device_type,device_conn_type,C14,C15,C16,C17,C18,C19,C20,C21"
)


def write_lines(path, rows, separator=","):
    lines = (row if isinstance(row, str) else separator.join(map(str, row)) for row in rows)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("".join(line + "\n" for line in lines))


def write_criteo(directory):
    choice = random.Random(0).choice
    counts, hashes = ["", -1, 3, 1000], ["", "00000123", "68fd1e64"]
    rows = [
        [i % 2, i, *(choice(counts) for _ in range(12)), *(choice(hashes) for _ in range(26))]
        for i in range(ROW_COUNT)
    ]
    write_lines(f"{directory}/train.txt", rows, "\t")


def write_avazu(directory):
    randrange = random.Random(0).randrange
    rows = [
        [10**19 + i, i % 2, 14102100 + randrange(3), *(randrange(3) for _ in range(21))]
        for i in range(ROW_COUNT)
    ]
    write_lines(f"{directory}/train.csv", [AVAZU_HEADER, *rows])


def write_libfm(directory, stem, field_count):
    randrange = random.Random(0).randrange
    for split, row_count in {"train": 84, "validation": 24, "test": 12}.items():
        rows = [
            [(-1) ** i, *(f"{4 * f + randrange(4)}:1" for f in range(field_count))] for i in range(row_count)
        ]
        write_lines(f"{directory}/{stem}.{split}.libfm", rows, " ")


def write_frappe(directory):
    write_libfm(directory, "frappe", 10)


def write_ml_tag(directory):
    write_libfm(directory, "ml-tag", 3)


def write_movielens(directory):
    write_lines(f"{directory}/u.data", [[i % 4, i, i % 5 + 1, 880000000 + i] for i in range(ROW_COUNT)], "\t")
    users = [[i, age, "F", "writer", f"0{i}123"] for i, age in enumerate((24, 25, 34, 35))]
    write_lines(f"{directory}/u.user", users, "|")


def write_kuairand(directory):
    """Write KuaiRand files to `directory`, with events sorted by user.

    Each of 3 users has an impression of video `i` on `days[i]`, and user 2 has the earliest timestamp.
    """
    days = [20220424, 20220425, 20220504, 20220505, 20220506, 20220507, 20220508]
    events = [
        [
            user,
            i,
            day,
            1300,
            1000 * i - user,
            (user + i) % 2,
            5000 * ((user + i) % 2),
            9000,
            i % 2,
            0,
            user % 2,
        ]
        for user in range(3)
        for i, day in enumerate(days)
    ]
    header = "user_id,video_id,date,hourmin,time_ms,is_click,play_time_ms,duration_ms,tab,long_view,is_like"
    write_lines(f"{directory}/data/log_standard_4_22_to_5_08_pure.csv", [header, *events, events[1]])
    header = (
        "user_id,user_active_degree,is_live_streamer,is_video_author,follow_user_num,fans_user_num,"
        "friend_user_num,register_days,onehot_feat0"
    )
    users = [[user, "full_active", 0, 1, 5, 6, 7, 800, 1] for user in range(3)]
    write_lines(f"{directory}/data/user_features_pure.csv", [header, *users])
    videos = [[i, 70 + i, "NORMAL", "Web", "9.0", '"20,43"', 9000] for i in range(len(days))]
    header = "video_id,author_id,video_type,upload_type,music_type,tag,video_duration"
    write_lines(f"{directory}/data/video_features_basic_pure.csv", [header, *videos])


def write_alimama(directory):
    """Write Alimama files to `directory`, with the last 20 events from `ALIMAMA_TEST_START` on.

    User 3 has no profile row, and ad 0 has a null brand.
    """
    events = [
        [i % 4, ALIMAMA_TEST_START - 100 + i, i % 3, "430548_1007", int(i % 5 > 0), int(i % 5 == 0)]
        for i in range(ROW_COUNT)
    ]
    write_lines(f"{directory}/raw_sample.csv", ["user,time_stamp,adgroup_id,pid,nonclk,clk", *events])
    header = (
        "userid,cms_segid,cms_group_id,final_gender_code,age_level,pvalue_level,shopping_level,occupation,"
        "new_user_class_level "
    )
    write_lines(
        f"{directory}/user_profile.csv", [header, *([i, 0, 5, 2, 4, "", i + 1, 0, ""] for i in range(3))]
    )
    advertisements = [[i, 60, 80, 1, i or "NULL", 10.5 * (i + 1)] for i in range(3)]
    write_lines(
        f"{directory}/ad_feature.csv",
        ["adgroup_id,cate_id,campaign_id,customer,brand,price", *advertisements],
    )


def write_aliccp(directory):
    def format_entries(*pairs):
        return "\x01".join(f"{field}\x02{value}\x031.0" for field, value in pairs)

    history = [("127_14", 3_000_000 + i) for i in range(10_000)]  # Exceeds the CSV field size limit.
    for split, row_count in {"train": ROW_COUNT, "test": 20}.items():
        users = [[f"{split}{i}", 3, format_entries(("101", i), ("127", 40), *history)] for i in range(4)]
        write_lines(f"{directory}/common_features_{split}.csv", users)
        samples = [
            [
                i,
                int(i % 5 == 0),
                0,
                f"{split}{i % 4}",
                4,
                format_entries(("205", i % 7), ("210", 8), ("210", 9), ("301", i % 3)),
            ]
            for i in range(row_count)
        ]
        write_lines(f"{directory}/sample_skeleton_{split}.csv", samples)
