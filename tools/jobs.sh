# Turns run_all.sh's experiments into jobs, and runs or prints them. Written for bash 3.2.
#
# A job is one line of shell: a pretraining run, then whatever is done with it. Its last act is to
# leave a mark named for the line's checksum, which is how a second call knows to skip it.

jobs='' line='' runs='' count=0 snapshots=0 images_seen=0

quoted() { printf ' %q' "$@"; }

# pretrain NAME METHOD N SEED FLAG...: begins a job, and sets $run to its folder.
pretrain() {
  local name=$1 method=$2 n=$3 seed=$4 script=$2.py
  shift 4
  [ -e "$script" ] || script=$root/$method.py # the user's own comes first
  [ -e "$script" ] || script=$root/extras/$method.py
  [ -e "$script" ] || fail "there is no script $method.py"
  [[ $n =~ ^([1-9][0-9]*|all)$ ]] || fail "a size is a number or the word all, not '$n'"
  end_job
  run=$OUT/${name}_n${n}_seed$seed
  [ "$n" = all ] || set -- --n "$n" "$@"
  line="${LAUNCH:-$(printf %q "$python")}$(quoted "$script" --data "$DATA" --seed "$seed" "$@")"
  line="$line${FLAGS:+ $FLAGS}$(quoted --out "$run")"
  runs="$runs$(quoted "$run")"
  count=$((count + 1))
  [[ " $* " == *" --save-every 0 "* ]] || snapshots=$((snapshots + 20))
  [ "$method" = ijepa ] && epochs=300 || epochs=1000
  images_seen=$((images_seen + ${n/all/100000} * epochs))
}

# probe CHECKPOINTS DATA FLAG...: CHECKPOINTS are the run's files, patterns for them, or random.
probe() {
  local file names=$1 data=$2
  shift 2
  line="$line &&$(quoted "$python" "$root/probe.py")"
  set -f
  for file in $names; do
    [ "$file" = random ] && line="$line random" || line="$line$(quoted "$run")/$file"
  done
  set +f
  line="$line$(quoted --data "$data" --out "$results/probe.csv" "$@")${PROBE_FLAGS:+ $PROBE_FLAGS}"
}

trace() { line="$line &&$(quoted "$python" "$root/fisher.py" "$run" "$@")${FISHER_FLAGS:+ $FISHER_FLAGS}"; }

picture() {
  local out=$results/${run##*/}_$1.png
  line="$line &&$(quoted "$python" "$root/plot.py" "$1" "$run/final.pt" --out "$out")"
}

fail() {
  echo "error: $1" >&2
  exit 2
}

end_job() {
  [ -n "$line" ] || return 0
  local sum
  sum=$(printf %s "$line" | cksum)
  jobs="$jobs${run##*/}.${sum%% *} $line"$'\n'
  line=
}

# each_unfinished FUNCTION: calls it with the job's place, name and whole command.
each_unfinished() {
  local name command place=0
  while read -r -u 3 name command; do
    place=$((place + 1))
    [ -z "$name" ] || [ -e "$results/jobs/$name.done" ] ||
      "$1" $place "${name%.*}" "$command && touch$(quoted "$results/jobs/$name.done")"
  done 3<<<"$jobs"
}

print_job() { echo "cd$(quoted "$PWD") && $3"; }

run_job() {
  [ $(($1 % WORKERS)) = $((worker % WORKERS)) ] || return 0
  local status=0 log=$results/jobs/$2.log
  echo "[$1/$count] $2" >&2
  if [ "$WORKERS" = 1 ]; then
    bash -c "$3" || status=$?
  else
    OMP_NUM_THREADS=${OMP_NUM_THREADS:-1} bash -c "$3" >"$log" 2>&1 || status=$?
    [ $status = 0 ] || tail -n 1 "$log" >&2
  fi
  [ $status != 130 ] || exit 130 # Ctrl-C stops them all
  draw >/dev/null 2>&1 || true   # a figure may have nothing to show yet
}

report_job() {
  echo "failed: $2" >&2
  failures=$((failures + 1))
}

# Draws each of $figures from what there is so far.
draw() {
  local figure input inputs=
  eval "set -- $runs"
  [ ! -e "$results/probe.csv" ] || inputs=$(quoted "$results/probe.csv")
  for input; do [ ! -e "$input/run.json" ] || inputs="$inputs$(quoted "$input")"; done
  [ -n "$inputs" ] || return 0
  for figure in $figures; do
    eval "$(quoted "$python" "$root/plot.py" "$figure" --out "$results/$figure.png")" \
      "$inputs $plot_flags" || return
  done
}

# The sizes are ViT-Tiny's at the default flags, and the time is 5 s for a step of 250 images.
announce() {
  local days=$((images_seen / 50 / 86400)) defaults=${FLAGS:+" at the default flags"}
  if [ "$target" = demo ]; then
    echo "demo: $count runs, into $OUT. Their progress is in $results/jobs" >&2
    return
  fi
  echo "$target: $count runs, which need about $((count / 2 + snapshots / 12 + 1)) GB in $OUT$defaults." \
    "Tiny-ImageNet needs 2 GB more, CIFAR-10 1 GB and VTAB-1k 15 GB." >&2
  [[ $jobs != *"--protocol finetune"* ]] ||
    echo "Each checkpoint is also fine-tuned for 100 epochs, which can take longer than pretraining." >&2
  if [ -n "$FLAGS" ] || has_gpu; then return; fi # FLAGS may make a run any size
  echo "There is no GPU, and two CPU cores would need about $((days + 1)) days to pretrain." \
    "'bash run_all.sh demo' takes ten minutes." >&2
  [ $days -lt 7 ] || [ -n "${ANYWAY:-}" ] || fail "not starting; ANYWAY=1 starts all the same"
}

run_jobs() {
  [ $count != 0 ] || fail "METHODS leaves $target nothing to run"
  announce
  if [ "$WORKERS" = 1 ]; then
    worker=0
    each_unfinished run_job
  else
    set -m # or the workers, which run in the background, would ignore a Ctrl-C
    trap 'for group in $(jobs -p); do kill -INT -- "-$group"; done; wait; exit 130' INT TERM
    for ((worker = 1; worker <= WORKERS; worker++)); do each_unfinished run_job & done
    set +m
    wait
  fi
  failures=0
  draw | tee "$results/table.txt" || failures=1
  each_unfinished report_job
  [ $failures = 0 ] || fail "not everything finished; the same command tries those again"
}
