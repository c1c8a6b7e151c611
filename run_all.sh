#!/usr/bin/env bash
# bash run_all.sh               the data-efficiency curves of the five methods and our own; needs a GPU
# bash run_all.sh demo          all five on generated shapes: offline, ten minutes on two CPU cores
# bash run_all.sh TARGET        one experiment of the papers:
#     Barlow thesis      curves lr overtraining selection
#     I-JEPA thesis      bottleneck predictor small snapshots augmentation updates diagnostics
#                        early-stopping
#     critical periods   fisher deficits layers distillation
# bash run_all.sh jobs TARGET   print its unfinished jobs, one a line, for GNU parallel or Slurm
# bash run_all.sh test | lint | benchmark | gpu-check
#
# Run again, it skips what is finished and resumes the rest. It installs what it lacks into .venv.
# METHODS, SIZES, SEEDS, DATA, FLAGS and more change an experiment: see docs/experiments.md.
set -euo pipefail
root=$(cd "$(dirname "$0")" && pwd)
source "$root/tools/environment.sh"
source "$root/tools/jobs.sh" # pretrain begins a job; probe, trace and picture add to it

: "${DATA:=tiny-imagenet}" "${CIFAR:=cifar10}" "${VTAB:=vtab}" "${FLAGS:=}"
ALL_SIZES="1000 2000 4000 8000 16000 32000 64000 100000"

# grid SIZES SEEDS FUNCTION: calls it with $n and $seed set, small runs first.
grid() {
  for n in ${SIZES:-$1}; do for seed in ${SEEDS:-$2}; do "$3"; done; done
}

# The Barlow thesis --------------------------------------------------------------------------------

curves() { # Figures 1 and 4 and Table 2, and the I-JEPA thesis' Figure 3
  one() {
    for method in ${METHODS:-barlow moco dino mae ijepa frugal}; do
      pretrain "${method##*/}" "$method" $n $seed --save-every 0
      local files=final.pt
      [[ $baselines == *" $seed "* ]] || files="final.pt random" baselines="$baselines $seed "
      probe "$files" "$CIFAR" --seed $seed --protocol cifar10-ijepa cifar10-barlow
      probe "$files" "$VTAB" --seed $seed
    done
  }
  baselines=
  grid "$ALL_SIZES" "42 43 44" one
}

lr() { # Table 1
  one() {
    for lr in 1e-4 3e-4 5e-4 7e-4 1.5e-3; do
      pretrain barlow-lr$lr barlow $n $seed --save-every 0 --lr $lr
    done
  }
  grid 8000 42 one
}

overtraining() { # Figure 5
  one() { pretrain barlow barlow $n $seed --save-every 0; }
  grid 1000 "42 43 44" one
}

selection() { # Figure 6
  one() {
    pretrain barlow-two-monitors barlow $n $seed --save-every 0 --monitor "$VTAB"
    probe "final.pt final_monitor.pt" "$VTAB"
  }
  grid "$ALL_SIZES" "42 43 44" one
}

# The I-JEPA thesis, with its own mask sampler -----------------------------------------------------

# ijepa DEPTH VARIANT CHECKPOINTS FLAG...
ijepa() {
  pretrain "ijepa-depth$1$2" ijepa $n $seed --masks official --predictor-depth "$1" "${@:4}"
  probe "$3" "$CIFAR" --protocol cifar10-ijepa
}

bottleneck() { # Figure 1
  one() { for depth in 6 1; do ijepa $depth "" final.pt; done; }
  grid "$ALL_SIZES" "0 1 2 3" one
}

predictor() { # Tables 1 and 2
  one() {
    for depth in 1 2 3 6; do ijepa $depth "" final.pt; done
    for depth in 1 6; do ijepa $depth -wide final.pt --predictor-width 384; done
  }
  grid 32000 0 one
}

small() { # Table 3
  one() { for depth in 6 1; do ijepa $depth -small final.pt --arch small; done; }
  grid "$ALL_SIZES" 0 one
}

snapshots() { # Table 4
  one() { ijepa 1 "" "epoch_*.pt"; }
  grid 100000 "0 1 2 3" one
}

augmentation() { # Table 5
  one() {
    ijepa 6 "" final.pt
    ijepa 6 -augmented final.pt --jitter 0.25 --blur
  }
  grid "16000 32000" 0 one
}

updates() { # Table 6 and Figure 2: as many updates as 300 epochs of 100,000 images
  one() {
    for depth in 6 1; do ijepa $depth -updates "epoch_*.pt final.pt" --steps "${STEPS:-58500}"; done
  }
  grid "16000 32000" 0 one
}

diagnostics() { # Table 7
  one() { for depth in 6 1; do ijepa $depth -monitored final.pt --monitor "$CIFAR"; done; }
  grid 32000 0 one
}

early-stopping() { # Table 8
  one() {
    for depth in 6 1; do
      ijepa $depth "" final.pt
      ijepa $depth -early final.pt --patience 50
    done
  }
  grid "16000 32000 64000 100000" 0 one
}

# The critical-periods paper: on ViT-Tiny, or with SCALE=paper on its own models -------------------

paper_recipe() {
  local views="--min-crop 0.4 --small-crops 8 --small-size 96"
  echo --image-size 224 --batch-size 1024 --eval-every 10 --warmup-steps 12500
  case $1 in
    simclr) echo --arch resnet50 --min-crop 0.08 --blur ;;
    vicreg) echo --arch resnet50 --min-crop 0.08 --blur --projector-width 8192 ;;
    dino) echo --arch base $views --strong-views --teacher-temperature 0.07 --prototypes 65536 \
      --head-width 2048 ;;
    mae) echo --arch base --lr 1.5e-4 --warmup-steps 50000 --min-crop 0.2 --decoder-width 512 \
      --decoder-depth 8 ;;
    dinov2) echo --arch small --patch-size 16 $views --blur --layer-scale 1e-5 --prototypes 4096 \
      --head-width 2048 ;;
  esac
}

# each_system FUNCTION: calls it with $method set too.
each_system() {
  local experiment=$1 sizes=16000
  [ "${SCALE:-}" != paper ] || sizes=all
  one() { for method in ${METHODS:-simclr vicreg dino mae dinov2}; do "$experiment"; done; }
  plot_flags="--score last"
  grid $sizes "42 43 44" one
}

# cosine VARIANT FLAG...
cosine() {
  local recipe=
  [ "${SCALE:-}" != paper ] || recipe=$(paper_recipe "$method")
  pretrain "${method##*/}-cosine$1" "$method" $n $seed --schedule cosine $recipe "${@:2}"
}

# both_domains CHECKPOINTS FLAG...: on the pretraining data, and on each of OOD, a list like PATH.
both_domains() {
  probe "$1" "$DATA" "${@:2}"
  [ -n "${OOD:-}" ] || probe "$1" "$VTAB" --tasks eurosat "${@:2}"
  while read -r -d : other; do
    [ -z "$other" ] || probe "$1" "$other" "${@:2}"
  done <<<"${OOD:-}:"
}

fisher() { # Figures 2, 4, 5, 7 and 9 to 11
  experiment() {
    cosine ""
    trace --estimator log
    trace
    both_domains "epoch_*.pt" --protocol "${PROTOCOL:-finetune}"
  }
  each_system experiment
}

deficits() { # Figures 3 and 8
  experiment() {
    for deficit in "" ${DEFICITS:-0:5 0:30 0:50 450:5 450:30 450:50 750:5 750:30 750:50}; do
      cosine "${deficit:+-deficit${deficit/:/-}}" ${deficit:+--save-every 0 --deficit $deficit}
      both_domains final.pt --protocol "${PROTOCOL:-finetune}"
    done
  }
  each_system experiment
}

layers() { # Figure 6
  experiment() {
    cosine ""
    trace
    both_domains final.pt --protocol linear --layers
    both_domains selected.txt --protocol linear --layers --if-selected
  }
  each_system experiment
}

distillation() { # Tables 1 and 2
  experiment() {
    cosine ""
    trace
    both_domains final.pt --protocol finetune
    both_domains selected.txt --protocol finetune --if-selected
    for weight in 0.5 0; do # 0 is our control, because distill also lowers the learning rate
      both_domains final.pt --protocol distill --distill-weight $weight --if-selected
    done
  }
  each_system experiment
}

# The demo: each method's settings are ours, for a small ViT and a few minutes ---------------------

demo() {
  DATA=shapes OUT=$results figures="log fisher scores" plot_flags="--score last --no-published"
  one() {
    local method=$1 pictures=$2
    [[ " ${METHODS:-$method} " == *" $method "* ]] || return 0
    pretrain $method $method 4000 42 --arch micro --image-size 32 --schedule cosine \
      --batch-size 100 --warmup-steps 50 --eval-every 4 --save-every 1000 "${@:3}"
    probe "epoch_0000.pt final.pt" shapes
    for name in views $pictures; do picture $name; done
    if [ $method = barlow ]; then
      probe random shapes --arch micro --image-size 32
      trace --batches 8
    fi
  }
  [[ " ${METHODS:-barlow} " == *" barlow "* ]] || figures="log scores"
  one dino attention --epochs 32 --batch-size 50 --lr 1e-3 --head-width 128 --prototypes 128 \
    --small-crops 0 --min-crop 0.5 --momentum 0.99 --teacher-temperature 0.015
  one ijepa "" --epochs 80 --lr 3e-3 --momentum 0.97 --predictor-depth 1 --predictor-width 64
  one mae reconstructions --epochs 64 --batch-size 50 --lr 3e-3 --decoder-depth 1 \
    --decoder-width 64 --mask-ratio 0.5 --min-crop 0.7
  one barlow "correlation neighbours" --epochs 32 --lr 1e-3 --projector-width 256 --save-every 2
  one moco "" --epochs 16 --lr 1e-3 --head-width 256
}

# --------------------------------------------------------------------------------------------------

action=run_jobs
if [ "${1:-}" = jobs ]; then
  action="each_unfinished print_job"
  shift
fi
target=${1:-curves}
case $target in
  curves | lr | overtraining | selection | bottleneck | predictor | small | snapshots | augmentation | \
    updates | diagnostics | early-stopping | fisher | deficits | layers | distillation | demo)
    [ $# -le 1 ] || fail "give one target at a time, and flags in FLAGS, not '$2'"
    use_python "[plot]" matplotlib
    [ $target != demo ] || : "${WORKERS:=2}"
    : "${OUT:=runs}" "${WORKERS:=1}"
    [[ $WORKERS =~ ^[1-9][0-9]*$ ]] || fail "WORKERS is a number from 1, not '$WORKERS'"
    results=$OUT/$target figures=$target plot_flags=
    $target
    end_job
    mkdir -p "$results/jobs"
    $action
    ;;
  test)
    use_python "[test,peers]" pytest matplotlib
    "$python" -c "import xdist" 2>/dev/null && cores="-n 2 --dist worksteal" || cores=
    cd "$root" && "$python" -m pytest $cores "${@:2}"
    ;;
  lint)
    use_python "[lint]" ruff mypy tqdm-stubs matplotlib
    cd "$root"
    "$python" -m ruff check .
    "$python" -m ruff format --check .
    "$python" -m mypy
    ;;
  benchmark)
    use_python "[peers]" lightly timm transformers
    cd "$root" && "$python" -m benchmarks.speed "${@:2}"
    ;;
  gpu-check)
    use_python "[test,peers]" pytest lightly timm transformers
    PYTHONPATH=$root "$python" -m benchmarks.gpu_check --data "$DATA" "${@:2}"
    ;;
  *)
    sed -n '2,/^set/s/^# \{0,1\}//p' "$root/run_all.sh" >&2
    [[ $target == -h || $target == --help || $target == help ]] || fail "no target is called $target"
    ;;
esac
