package queue

import (
	"cmp"
	"math"
	"slices"
	"time"
)

// class is the first key of the order.
type class int

const (
	// classFits and classOverflows are of pods that are evicted at a known time.
	classFits class = iota
	classOverflows
	classEvacuating
	classAsked
)

// usualRate stands for a node's link where no bandwidth is set, in bytes a second.
const usualRate = 100 << 20

func (q Queue) class(m *migration) class {
	due := m.Due()
	seconds := m.Status.CurrentSource().StagedBytes() / cmp.Or(q.limits(m.Status.SourceNode).Bandwidth, usualRate)
	switch {
	case !m.Evacuates():
		return classAsked
	case due.IsZero():
		return classEvacuating
	case q.Now.Add(time.Duration(seconds) * time.Second).Before(due):
		return classFits
	}
	return classOverflows
}

// inTurn sorts those that wait. Under a deadline the pods of higher priority go first, and then the smaller
// ones. Otherwise the namespaces of a node take turns, counting the places that they hold.
func (q Queue) inTurn(waiting, holding []*migration) {
	type share struct{ node, namespace string }
	type rank struct {
		class class
		round int
	}
	taken, ranks := map[share]int{}, map[*migration]rank{}
	for _, m := range holding {
		taken[share{m.Status.SourceNode, m.Namespace}]++
	}
	for _, m := range waiting {
		ranks[m] = rank{class: q.class(m)}
	}
	slices.SortFunc(waiting, func(a, b *migration) int { return cmp.Or(cmp.Compare(ranks[a].class, ranks[b].class), byAge(a, b)) })
	for _, m := range waiting {
		own := share{m.Status.SourceNode, m.Namespace}
		ranks[m] = rank{ranks[m].class, taken[own]}
		taken[own]++
	}
	slices.SortStableFunc(waiting, func(a, b *migration) int {
		if order := cmp.Compare(ranks[a].class, ranks[b].class); order != 0 || ranks[a].class > classOverflows {
			return cmp.Or(order, cmp.Compare(ranks[a].round, ranks[b].round))
		}
		return cmp.Or(cmp.Compare(b.Status.Ledger.Priority, a.Status.Ledger.Priority),
			cmp.Compare(a.Status.CurrentSource().StagedBytes(), b.Status.CurrentSource().StagedBytes()))
	})
}

// byAge is by creation. The API server keeps whole seconds of that, so within one it is by who waited first.
func byAge(a, b *migration) int {
	return cmp.Or(a.CreationTimestamp.Compare(b.CreationTimestamp.Time), cmp.Compare(queuedSince(a), queuedSince(b)), cmp.Compare(a.UID, b.UID))
}

func queuedSince(m *migration) int64 {
	if since := m.Status.Ledger.QueuedSince; since != nil {
		return since.UnixMicro()
	}
	return math.MaxInt64
}
