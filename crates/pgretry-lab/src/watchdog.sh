#!/bin/sh
# Cleans up after one sandbox, whose folder is $1. Its owner writes a line with the id of each
# process that it starts, and an empty line once that has ended. The pipe closes when the owner
# lets go of it or dies, in whatever way.
trap '' INT TERM HUP
dir=$1
pid=
while read -r line; do pid=$line; done

# A frozen process would not hear the signals below.
[ ! -e "$dir/frozen" ] || while read -r frozen; do kill -CONT "$frozen"; done <"$dir/frozen"

if [ -n "$pid" ]; then
    # PostgreSQL ends its children and then removes its pid file. PgBouncer has neither.
    [ ! -d "$dir/data" ] || kill -QUIT "$pid"
    tries=0
    while [ -e "$dir/data/postmaster.pid" ] && kill -0 "$pid" && [ $((tries += 1)) -lt 200 ]; do
        sleep 0.05
    done
    kill -KILL "$pid"
fi

# A server that was killed leaves its shared memory behind.
segment=$(sed -n '7s/.* //p' "$dir/data/postmaster.pid")
[ -z "$segment" ] || ipcrm -m "$segment"

rm -rf "$dir" || { sleep 2 && rm -rf "$dir"; }
