#!/usr/bin/env bash
# bash run_all.sh               the data-efficiency curves of the five methods and our own; needs a GPU
# bash run_all.sh laptop        the same curves with a small ViT, overnight on a CPU
# bash run_all.sh demo          all five on generated shapes: offline, ten minutes on two CPU cores
# bash run_all.sh own PATH      from your own images to an answer: which encoder, and would more help
# bash run_all.sh course        the exercises and pictures of docs/course; METHODS picks a chapter
# bash run_all.sh TARGET        one experiment of the papers:
#     Barlow thesis      curves lr overtraining selection
#     I-JEPA thesis      bottleneck predictor small snapshots augmentation updates diagnostics
#                        early-stopping
#     critical periods   fisher deficits layers distillation, and periods: all of it, for a CPU
# bash run_all.sh jobs TARGET   print its unfinished jobs, one a line, for GNU parallel or Slurm
# bash run_all.sh test [--all] | lint | benchmark | gpu-check
#
# Run again, it skips what is finished and resumes the rest. It installs what it lacks into .venv.
# METHODS, SIZES, SEEDS, DATA, FLAGS and more change an experiment: see docs/experiments.md.
set -euo pipefail
root=$(cd "$(dirname "$0")" && pwd)
source "$root/small_data_ssl/environment.sh"
export PYTHONPATH=${PYTHONPATH:+$PYTHONPATH:}$root # so that a script of your own finds common.py

: "${DATA:=tiny-imagenet}" "${CIFAR:=cifar10}" "${VTAB:=vtab}" "${OUT:=runs}"
ALL_SIZES="1000 2000 4000 8000 16000 32000 64000 100000"

# An experiment lists commands, which you can also run by hand. small_data_ssl/jobs.py runs the list.
plan=
list() { local IFS=$'\037'; plan+="$*"$'\036'; }
job() { list job "$@"; }       # a pretraining run
and() { list and "$@"; }       # what is then done with that run
figure() { list figure "$@"; } # drawn from the table and the runs; the first one after every job
after() { list after "$@"; }   # run as it stands, when every job has finished
remark() { list remark "$@"; } # printed at the end

# For a CPU: one small ViT, and each method's small recipe. All of these settings are ours ---------

small_recipe() {
  echo --arch micro --image-size 32 --patch-size 4 --schedule cosine --batch-size 50 --warmup-steps 20
  case $1 in
    barlow) echo --muon --lr 6e-3 --batch-size 125 --linear-head --projector-width 64 \
      --redundancy-weight 0.03 --view-size 16 --min-crop 0.3 --max-crop 0.6 ;;
    moco) echo --muon --lr 6e-3 --batch-size 100 --linear-head --output-width 64 --temperature 0.1 \
      --momentum 0.8 --view-size 16 --min-crop 0.3 --max-crop 0.7 ;;
    dino | dinov2) echo --muon --lr 6e-3 --batch-size 100 --linear-head --prototypes 512 --sinkhorn \
      --teacher-temperature 0.015 --momentum 0.8 --drop-path 0 --final-weight-decay 0.04 \
      --small-crops 0 --view-size 16 --min-crop 0.3 --max-crop 0.7 ;;
    simclr) echo --muon --lr 6e-3 --batch-size 100 --linear-head --output-width 64 --temperature 0.1 \
      --view-size 16 --min-crop 0.3 --max-crop 0.7 ;;
    vicreg) echo --muon --lr 6e-3 --batch-size 100 --linear-head --projector-width 64 \
      --view-size 16 --min-crop 0.3 --max-crop 0.7 ;;
    mae) echo --muon --lr 4e-3 --decoder-width 32 --decoder-depth 1 --mask-ratio 0.7 ;;
    ijepa) echo --muon --lr 3e-3 --predictor-width 64 --predictor-depth 1 --momentum 0.9 ;;
    frugal) echo --lr 4e-3 --crops 3 --min-crop 0.15 --max-crop 0.6 --pool cls --mix 0 \
      --temperature 0.1 --weight-decay 0.05 --mimetic --sincos ;;
  esac
}

# Most of a picture of `shapes` is a fine pattern, which MAE can paint only if it sees more of it.
shapes_recipe() {
  small_recipe $1
  [ $1 != mae ] || echo --mask-ratio 0.5 --min-crop 0.7 --decoder-width 64
}

laptop() {
  local first=
  for n in ${SIZES:-50 250 1000 4000 16000}; do for seed in ${SEEDS:-42 43}; do
    for method in ${METHODS:-barlow moco dino mae ijepa frugal}; do
      run=$results/${method##*/}_n${n}_seed$seed
      job python "$method.py" --data "$DATA" --seed $seed --n $n $(small_recipe "${method##*/}") \
        --epochs 40 --eval-every 0 --save-every 1000 --out "$run"
      scored=("$run/final.pt")
      [ $n != ${first:=$n} ] || scored+=("$run/epoch_0000.pt" pixels) # these are the same at every size
      and python probe.py "${scored[@]}" --data "$CIFAR" --out "$table" --protocol linear-10k --standardize
    done
  done; done
  figure python plot.py curves --out "$results/curves.png" --score last --no-published
}

demo() {
  local sizes=(${SIZES:-125 500 2000}) seeds=(${SEEDS:-42})
  local largest=${sizes[${#sizes[@]} - 1]}
  figure python plot.py curves --out "$results/curves.png" --score last --no-published
  figure python plot.py scores --out "$results/scores.png" --score last
  figure python plot.py log --out "$results/log.png"
  for n in "${sizes[@]}"; do for seed in "${seeds[@]}"; do
    for method in ${METHODS:-barlow dino ijepa moco mae}; do
      name=${method##*/} run=$results/${method##*/}_n${n}_seed$seed
      job python "$method.py" --data shapes --seed $seed --n $n $(shapes_recipe "$name") \
        --epochs 16 --eval-every 4 --save-every 2 --out "$run"
      scored=("$run/final.pt")
      [ $n != $largest ] || scored+=("$run/epoch_0000.pt" pixels)
      and python probe.py "${scored[@]}" --data shapes --out "$table" --shots 10 --draws 5
      [ $n = $largest ] && [ $seed = ${seeds[0]} ] || continue
      case $name in
        barlow) pictures="views correlation neighbours" ;;
        dino) pictures="views attention" ;;
        mae) pictures="views reconstructions" ;;
        *) pictures=views ;;
      esac
      for picture in $pictures; do
        and python plot.py $picture "$run/final.pt" --out "$results/${name}_$picture.png"
      done
      if [ $name = barlow ]; then
        and python fisher.py "$run" --batches 4
        figure python plot.py fisher --out "$results/fisher.png" --score last --no-published
      fi
    done
  done; done
}

own() {
  local methods sizes seeds epochs device shots classes pretrained column bands cache picked
  picked=$("$python" -m small_data_ssl.scoring.own "$DATA" "$results")
  for name in methods sizes seeds epochs device shots classes pretrained column bands cache; do
    read -r $name
  done <<<"${picked//$'\r'/}" # Windows ends lines with two characters
  local images=(--data "$DATA" --cache "$cache" ${column:+--label-column "$column"} ${bands:+--bands "$bands"})
  local baselines="colour $pretrained" first=${sizes%% *}
  for n in $sizes; do for seed in $seeds; do for method in $methods; do
    run=$results/${method##*/}_n${n}_seed$seed recipe="--schedule cosine --warmup-steps 100"
    [ $device = gpu ] || recipe=$(small_recipe "${method##*/}")
    job python "$method.py" --data "$DATA" --seed $seed --n $n $recipe \
      --epochs $epochs --eval-every 0 --save-every 1000 --out "$run" # no score chooses a checkpoint
    if [ -z "$shots" ]; then
      and python probe.py "$run/final.pt" "${images[@]}" --export "$results/features.npz"
      and python plot.py neighbours "$run/final.pt" --out "$results/neighbours.png"
      continue
    fi
    scored=("$run/final.pt")
    [ $n != $first ] || scored+=("$run/epoch_0000.pt")
    and python probe.py "${scored[@]}" $baselines "${images[@]}" --shots $shots --draws 5 --out "$table"
    baselines=
  done; done; done
  if [ -n "$shots" ]; then
    figure python plot.py verdict --out "$results/curves.png" --score last
    [ $classes -gt 60 ] || figure python plot.py confusions --out "$results/confusions.png"
  else
    figure python plot.py log --out "$results/log.png"
    remark "The features are in $results/features.npz, and $results/neighbours.png shows what they find alike."
    remark "With no labels, nothing was scored. Some 15 labels in each of two or more classes would tell whether"
    remark "pretraining helped, whether a downloaded model is better, and whether more images would help."
  fi
}

# exercise NAME FLAG...: $method's small recipe with those flags changed, and its probe.
exercise() {
  run=$results/${method}_$1_seed$seed
  job python "$method.py" --data shapes --seed $seed --n ${SIZES:-1000} $(shapes_recipe $method) \
    --epochs 24 --eval-every 3 --save-every 2 "${@:2}" --out "$run"
  scored=("$run/final.pt")
  [ $1 != healthy ] || scored+=("$run/epoch_0000.pt")
  and python probe.py "${scored[@]}" --data shapes --out "$table" --shots 10 --draws 5
}

course() {
  local seeds=(${SEEDS:-42 43}) pictures=${PICTURES:-$results}
  figure python plot.py ends --out "$results/ends.png" --score last
  for method in ${METHODS:-barlow moco dino mae ijepa frugal}; do
    for seed in "${seeds[@]}"; do
      exercise healthy
      case $method in
        barlow)
          exercise collapsed --redundancy-weight 0
          exercise wide --projector-width 1024
          drawn="views correlation" ;;
        moco)
          exercise collapsed --temperature 10
          exercise shortcut --min-crop 1 --max-crop 1 --no-colour
          drawn=views ;;
        dino)
          exercise collapsed --teacher-temperature 1
          exercise no-centre --no-sinkhorn --no-linear-head --centre-momentum 1
          drawn=attention ;;
        mae)
          and python fisher.py "$run" --batches 4
          exercise collapsed --lr 1
          exercise hard --mask-ratio 0.9
          exercise early-noise --deficit 0:6
          exercise late-noise --deficit 18:6
          drawn=reconstructions ;;
        ijepa)
          exercise collapsed --momentum 0
          exercise frozen-teacher --momentum 1
          drawn=views ;;
        frugal)
          exercise warm --temperature 1 ;;
      esac
    done
    run=$results/${method}_healthy_seed${seeds[0]}
    [ -n "${drawn:-}" ] || continue
    after python plot.py health "$run" "${run/_healthy_/_collapsed_}" --out "$pictures/${method}_health.png"
    for picture in $drawn; do
      after python plot.py $picture "$run/final.pt" --out "$pictures/${method}_$picture.png"
    done
    drawn=
  done
  after python plot.py curves "$root/results/laptop/probe.csv" --score last --no-published --out "$pictures/curves.png"
  after python plot.py peaks "$root"/results/frugal/n*_seed* --out "$pictures/peaks.png"
  after python plot.py periods "$root"/results/critical-periods/{probe.csv,*_seed*} --score last \
    --out "$pictures/periods.png"
}

# The Barlow thesis --------------------------------------------------------------------------------

curves() { # Figures 1 and 4 and Table 2, and the I-JEPA thesis' Figure 3
  local baselines=
  for n in ${SIZES:-$ALL_SIZES}; do for seed in ${SEEDS:-42 43 44}; do
    for method in ${METHODS:-barlow moco dino mae ijepa frugal}; do
      run=$OUT/${method##*/}_n${n}_seed$seed random= pool=
      [ ${method##*/} != frugal ] || pool="--pool mean" # it does not train the CLS token's output
      [[ $baselines == *" $seed "* ]] || random=random baselines+=" $seed " # once for each seed
      job python "$method.py" --data "$DATA" --seed $seed --n $n --save-every 0 --out "$run"
      and python probe.py "$run/final.pt" $random --data "$CIFAR" --out "$table" --seed $seed \
        --protocol cifar10-ijepa cifar10-barlow $pool
      and python probe.py "$run/final.pt" $random --data "$VTAB" --out "$table" --seed $seed
      and python probe.py "$run/final.pt" $random --data "$CIFAR" --out "$table" --seed $seed \
        --protocol cifar10-barlow $pool --standardize # or else MAE is judged by its features' scale
    done
  done; done
}

lr() { # Table 1
  for n in ${SIZES:-8000}; do for seed in ${SEEDS:-42}; do for lr in 1e-4 3e-4 5e-4 7e-4 1.5e-3; do
    run=$OUT/barlow-lr${lr}_n${n}_seed$seed
    job python barlow.py --data "$DATA" --seed $seed --n $n --save-every 0 --lr $lr --out "$run"
  done; done; done
}

overtraining() { # Figure 5
  for n in ${SIZES:-1000}; do for seed in ${SEEDS:-42 43 44}; do
    run=$OUT/barlow_n${n}_seed$seed
    job python barlow.py --data "$DATA" --seed $seed --n $n --save-every 0 --out "$run"
  done; done
}

selection() { # Figure 6
  for n in ${SIZES:-$ALL_SIZES}; do for seed in ${SEEDS:-42 43 44}; do
    run=$OUT/barlow-two-monitors_n${n}_seed$seed
    job python barlow.py --data "$DATA" --seed $seed --n $n --save-every 0 --monitor "$VTAB" --out "$run"
    and python probe.py "$run/final.pt" "$run/final_monitor.pt" --data "$VTAB" --out "$table"
  done; done
}

# The I-JEPA thesis, with its own mask sampler -----------------------------------------------------

# ijepa DEPTH NAME CHECKPOINTS FLAG...: one run at $n and $seed, and its probe.
ijepa() {
  run=$OUT/ijepa-depth$1$2_n${n}_seed$seed
  job python ijepa.py --data "$DATA" --seed $seed --n $n --masks official --predictor-depth $1 "${@:4}" --out "$run"
  case $3 in
    final) files=("$run/final.pt") ;;
    snapshots) files=("$run/epoch_*.pt") ;;
    both) files=("$run/epoch_*.pt" "$run/final.pt") ;;
  esac
  and python probe.py "${files[@]}" --data "$CIFAR" --out "$table" --protocol cifar10-ijepa
}

bottleneck() { # Figure 1
  for n in ${SIZES:-$ALL_SIZES}; do for seed in ${SEEDS:-0 1 2 3}; do
    for depth in 6 1; do ijepa $depth "" final; done
  done; done
}

predictor() { # Tables 1 and 2
  for n in ${SIZES:-32000}; do for seed in ${SEEDS:-0}; do
    for depth in 1 2 3 6; do ijepa $depth "" final; done
    for depth in 1 6; do ijepa $depth -wide final --predictor-width 384; done
  done; done
}

small() { # Table 3
  for n in ${SIZES:-$ALL_SIZES}; do for seed in ${SEEDS:-0}; do
    for depth in 6 1; do ijepa $depth -small final --arch small; done
  done; done
}

snapshots() { # Table 4
  for n in ${SIZES:-100000}; do for seed in ${SEEDS:-0 1 2 3}; do ijepa 1 "" snapshots; done; done
}

augmentation() { # Table 5
  for n in ${SIZES:-16000 32000}; do for seed in ${SEEDS:-0}; do
    ijepa 6 "" final
    ijepa 6 -augmented final --jitter 0.25 --blur
  done; done
}

updates() { # Table 6 and Figure 2: as many updates as 300 epochs of 100,000 images
  for n in ${SIZES:-16000 32000}; do for seed in ${SEEDS:-0}; do
    for depth in 6 1; do ijepa $depth -updates both --steps "${STEPS:-58500}"; done
  done; done
}

diagnostics() { # Table 7
  for n in ${SIZES:-32000}; do for seed in ${SEEDS:-0}; do
    for depth in 6 1; do ijepa $depth -monitored final --monitor "$CIFAR"; done
  done; done
}

early-stopping() { # Table 8
  for n in ${SIZES:-16000 32000 64000 100000}; do for seed in ${SEEDS:-0}; do for depth in 6 1; do
    ijepa $depth "" final
    ijepa $depth -early final --patience 50
  done; done; done
}

# The critical-periods paper: on ViT-Tiny, or with SCALE=paper on its own models -------------------

SYSTEMS=${METHODS:-simclr vicreg dino mae dinov2} SYSTEM_SIZES=${SIZES:-16000}
[ "${SCALE:-}" != paper ] || SYSTEM_SIZES=${SIZES:-all}

paper_recipe() {
  [ "${SCALE:-}" = paper ] || return 0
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

# cosine NAME FLAG...: one run of $method at $n and $seed.
cosine() {
  run=$OUT/${method##*/}-cosine$1_n${n}_seed$seed
  job python "$method.py" --data "$DATA" --seed $seed --n $n --schedule cosine $(paper_recipe "$method") \
    "${@:2}" --out "$run"
}

# both_domains CHECKPOINT FLAG...: probes on the pretraining data, and on each of OOD, a list like PATH.
both_domains() {
  and python probe.py "$run/$1" --data "$DATA" --out "$table" "${@:2}"
  [ -n "${OOD:-}" ] || and python probe.py "$run/$1" --data "$VTAB" --out "$table" --tasks eurosat "${@:2}"
  while read -r -d : other; do
    [ -z "$other" ] || and python probe.py "$run/$1" --data "$other" --out "$table" "${@:2}"
  done <<<"${OOD:-}:"
}

fisher() { # Figures 2, 4, 5, 7 and 9 to 11
  for n in $SYSTEM_SIZES; do for seed in ${SEEDS:-42 43 44}; do for method in $SYSTEMS; do
    cosine ""
    and python fisher.py "$run" --estimator log
    and python fisher.py "$run"
    both_domains "epoch_*.pt" --protocol "${PROTOCOL:-finetune}"
  done; done; done
}

deficits() { # Figures 3 and 8
  for n in $SYSTEM_SIZES; do for seed in ${SEEDS:-42 43 44}; do for method in $SYSTEMS; do
    cosine ""
    both_domains final.pt --protocol "${PROTOCOL:-finetune}"
    for deficit in ${DEFICITS:-0:5 0:30 0:50 450:5 450:30 450:50 750:5 750:30 750:50}; do
      cosine "-deficit${deficit/:/-}" --save-every 0 --deficit $deficit
      both_domains final.pt --protocol "${PROTOCOL:-finetune}"
    done
  done; done; done
}

layers() { # Figure 6
  for n in $SYSTEM_SIZES; do for seed in ${SEEDS:-42 43 44}; do for method in $SYSTEMS; do
    cosine ""
    and python fisher.py "$run"
    both_domains final.pt --protocol linear --layers
    both_domains selected.txt --protocol linear --layers --if-selected
  done; done; done
}

distillation() { # Tables 1 and 2
  for n in $SYSTEM_SIZES; do for seed in ${SEEDS:-42 43 44}; do for method in $SYSTEMS; do
    cosine ""
    and python fisher.py "$run"
    both_domains final.pt --protocol finetune
    both_domains selected.txt --protocol finetune --if-selected
    for weight in 0.5 0; do # 0 is our control, because distill also lowers the learning rate
      both_domains final.pt --protocol distill --distill-weight $weight --if-selected
    done
  done; done; done
}

periods() { # the four claims, with a small ViT. A rate that stays at its peak is the control
  local small="--arch micro --image-size 32 --batch-size 100 --lr 1e-3 --warmup-steps 100 --eval-every 0"
  local frozen="--protocol linear-10k --standardize"
  local tuned="--epochs 60 --lr 2e-3 --batch-size 100 --max-images 2000" # one rate, so only the term differs
  for seed in ${SEEDS:-42 43 44}; do for n in ${SIZES:-1000}; do for method in ${METHODS:-mae vicreg}; do
    case $method in # so small a run may never close, so the teacher is from the paper's epoch of closure
      mae) own="--decoder-width 64 --decoder-depth 1" closure=150 ;;
      vicreg) own="--projector-width 256 --view-size 16 --max-crop 0.7" closure=350 ;;
      *) own= closure=400 ;;
    esac
    teacher=$(printf epoch_%04d.pt ${CLOSURE:-$closure})
    for final_lr in 0 1e-3; do
      cosine "-to$final_lr" $small $own --final-lr $final_lr --save-every 10
      and python fisher.py "$run" --estimator log
      and python fisher.py "$run" --batches 4
      both_domains final.pt $frozen
      if [ $final_lr = 0 ]; then
        both_domains "epoch_*00.pt" $frozen
        both_domains $teacher $frozen
        both_domains final.pt --protocol finetune distill $tuned --teacher "$run/$teacher"
        both_domains final.pt --protocol distill $tuned --teacher "$run/$teacher" --distill-relative
      fi
      for deficit in ${DEFICITS:-0:50 750:50}; do
        cosine "-to$final_lr-deficit${deficit/:/-}" $small $own --final-lr $final_lr --save-every 0 --deficit $deficit
        both_domains final.pt $frozen
      done
    done
  done; done; done
  figure python plot.py periods --out "$results/periods.png" --score last
}

# --------------------------------------------------------------------------------------------------

fail() { echo "error: $1" >&2; exit 2; }

action=run
if [ "${1:-}" = jobs ]; then action=print; shift; fi
target=${1:-curves}
results=$OUT/$target
table=$results/probe.csv
case $target in
  laptop | demo | course | periods) : "${WORKERS:=2}" ;;
  own)
    [ $# -ge 2 ] || [ "$DATA" != tiny-imagenet ] || fail "own needs your images: bash run_all.sh own PATH"
    [ $# -lt 2 ] || { DATA=$2; shift; }
    : "${WORKERS:=2}"
    use_python "[plot,pretrained,tiff]" matplotlib
    ;;
  curves | lr | overtraining | selection | bottleneck | predictor | small | snapshots | augmentation | \
    updates | diagnostics | early-stopping)
    figure python plot.py $target --out "$results/$target.png"
    ;;
  fisher | deficits | layers | distillation)
    figure python plot.py $target --out "$results/$target.png" --score last
    ;;
  test)
    use_python "[test,peers]" pytest matplotlib
    "$python" -c "import xdist" 2>/dev/null && cores="-n 2 --dist worksteal" || cores=
    cd "$root"
    exec "$python" -m pytest $cores "${@:2}"
    ;;
  lint)
    use_python "[lint]" ruff mypy tqdm-stubs matplotlib
    cd "$root"
    "$python" -m ruff check .
    "$python" -m ruff format --check .
    exec "$python" -m mypy
    ;;
  benchmark)
    use_python "[peers]" lightly timm transformers
    cd "$root"
    exec "$python" -m benchmarks.speed "${@:2}"
    ;;
  gpu-check)
    use_python "[test,peers]" pytest lightly timm transformers
    exec "$python" -m benchmarks.gpu_check --data "$DATA" "${@:2}"
    ;;
  *)
    sed -n '2,/^set/s/^# \{0,1\}//p' "$root/run_all.sh" >&2
    [[ $target == -h || $target == --help || $target == help ]] || fail "no target is called $target"
    exit
    ;;
esac

[ $# -le 1 ] || fail "give one target at a time, and flags in FLAGS, not '$2'"
use_python "[plot]" matplotlib
$target
exec "$python" "$root/small_data_ssl/jobs.py" $action $target "$results" "${WORKERS:-1}" <<<"$plan"
