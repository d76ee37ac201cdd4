package store

import (
	"context"

	"golang.org/x/sync/errgroup"

	"drover.dev/drover/internal/errclass"
)

// leastUse is how much of an earlier pack must be in use for it to be drawn on again. So a restore
// fetches at most about four times what it needs.
const leastUse = 0.25

// drawOn makes the base's blocks known, so that they are not uploaded again.
func (w *Writer) drawOn(ctx context.Context, base Ref) error {
	m, err := getRecord[manifest](ctx, w.store, base.object(manifestSuffix), base.Key)
	if err != nil {
		return err
	}
	known, err := getRecord[index](ctx, w.store, base.object(indexSuffix), base.Key)
	if err != nil {
		return err
	}
	used := make([]float64, len(m.Packs))
	for _, p := range known.Places {
		if !p.within(m.Packs) || len(known.Sums) != sumBytes*len(known.Places) {
			return errclass.SnapshotInvalid.Errorf("the index does not fit its manifest")
		}
		used[p.Pack] += float64(p.Length)
	}
	sound, err := w.authenticate(ctx, m.Packs, used)
	if err != nil {
		return err
	}
	for i, p := range known.Places {
		if sound[p.Pack] {
			w.blocks[sum(known.Sums[i*sumBytes:])] = block{place: p}
		}
	}
	for i := range m.Packs {
		w.packs = append(w.packs, &m.Packs[i])
	}
	w.salt = known.Salt
	return nil
}

// authenticate reads each pack that is worth drawing on. A damaged one would pass into every later snapshot.
func (w *Writer) authenticate(ctx context.Context, packs []pack, used []float64) (sound []bool, err error) {
	sound = make([]bool, len(packs))
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(requestsAtOnce)
	for i, p := range packs {
		if used[i] < leastUse*float64(p.ContentBytes) || ctx.Err() != nil {
			continue
		}
		group.Go(func() error {
			err := w.store.authenticate(ctx, p.Name, p.Key)
			if sound[i] = err == nil; sound[i] {
				w.scanned.Add(int64(p.ContentBytes))
			} else if !isDamage(err) {
				return err
			}
			return nil
		})
	}
	return sound, group.Wait()
}

func isDamage(err error) bool { return errclass.Of(err, "").Class == errclass.SnapshotInvalid }
