package machine

import (
	"context"
	"errors"
	"os"
	"time"

	"sigs.k8s.io/controller-runtime/pkg/log"

	"drover.dev/drover/checkpoint/bundle"
	"drover.dev/drover/checkpoint/proc"
	"drover.dev/drover/checkpoint/proc/freezer"
	"drover.dev/drover/checkpoint/proc/priority"
	"drover.dev/drover/internal/heap"
	"drover.dev/drover/kubelet-plugin/attempt/journal"
)

// afterglow is how long the agent and the shim stay ahead once the pod has its own limits again. It covers
// the commit, the relay of held packets and the first page faults.
const afterglow = 100 * time.Millisecond

// haste runs the work on one pod at priority. A failure costs only time, so it is logged.
type haste struct {
	board *priority.Board
	pod   journal.Pod
}

func (h haste) claims() (ofPod, ofServices priority.Claim) {
	return priority.Claim(h.pod.UID), priority.Claim("services for " + h.pod.UID)
}

// begin returns a function that takes in the cgroups which runc has made since.
func (h haste) begin(ctx context.Context) (renew func(context.Context)) {
	heap.Postpone(heap.UsualPause)
	ofPod, ofServices := h.claims()
	podWishes, serviceWishes, err := h.wishes()
	if err := errors.Join(err, h.board.Raise(ofServices, serviceWishes), h.board.Raise(ofPod, podWishes)); err != nil {
		log.FromContext(ctx).Error(err, "The pause may have to wait for the CPU")
	}
	return func(context.Context) { _ = h.board.Raise(ofPod, podWishes) }
}

// yield has the agent's other work, and so the pre-copy, give way to the node's pods. It is repeated for
// each move, since systemd may have put the weight back.
func (h haste) yield(ctx context.Context) {
	containers, err := h.containers()
	agent, agentErr := freezer.Folder(os.Getpid(), "cpu")
	if err = errors.Join(err, agentErr); err == nil && len(containers) > 0 {
		var modest priority.Wish
		if modest, err = priority.OfNode().Modest(agent, containers[0]); err == nil {
			err = h.board.Lower(modest)
		}
	}
	if err != nil {
		log.FromContext(ctx).Error(err, "The pre-copy may slow the node's pods")
	}
}

// containers returns the folders of their cgroups.
func (h haste) containers() (folders []string, err error) {
	for _, c := range h.pod.Containers {
		spec, err := c.Bundle.Spec()
		if err != nil {
			return nil, err
		}
		folders = append(folders, freezer.FolderAt(bundle.CgroupPath(spec), "cpu"))
	}
	return folders, nil
}

func (h haste) wishes() (ofPod, ofServices []priority.Wish, err error) {
	containers, err := h.containers()
	if err != nil {
		return nil, nil, err
	}
	sandbox, err := h.pod.Sandbox.Pid()
	if err != nil {
		return nil, nil, err
	}
	stat, err := proc.StatOf(sandbox)
	shim, shimErr := freezer.Folder(stat.PPID, "cpu")
	agent, agentErr := freezer.Folder(os.Getpid(), "cpu")
	if err := errors.Join(err, shimErr, agentErr); err != nil {
		return nil, nil, err
	}
	return priority.OfNode().Wishes(containers, []string{agent, shim})
}

// end returns once the pod has its own limits and weight.
func (h haste) end(ctx context.Context) {
	ofPod, ofServices := h.claims()
	release := func(claim priority.Claim) {
		if err := h.board.Release(claim); err != nil {
			log.FromContext(ctx).Error(err, "Failed to put back a CPU limit or weight")
		}
	}
	release(ofPod)
	time.AfterFunc(afterglow, func() { release(ofServices) })
}
