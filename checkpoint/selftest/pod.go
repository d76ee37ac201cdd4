package selftest

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"drover.dev/drover/checkpoint"
	"drover.dev/drover/checkpoint/criu"
	"drover.dev/drover/checkpoint/criu/fixups/ipc"
	"drover.dev/drover/checkpoint/files"
	"drover.dev/drover/checkpoint/proc"
)

// volume is where the containers of a pod have a folder in common.
const volume = "/volume"

// pod is containers that share a volume, a network and System V objects.
type pod struct {
	dir          string
	network, ipc *os.File
	trees        checkpoint.Trees
	containers   []*container
}

// newPod starts nothing, and removes the containers that an earlier run left. Remove the result, also after an error.
func newPod(ctx context.Context, dir string, names []string) (*pod, error) {
	p := &pod{dir: dir, trees: checkpoint.Trees{volume: {Root: dir + volume}}}
	err := proc.OnSpareThread(func() (err error) {
		if err = unix.Unshare(unix.CLONE_NEWNET | unix.CLONE_NEWIPC); err == nil {
			p.network, err = os.Open("/proc/thread-self/ns/net")
		}
		if err == nil {
			p.ipc, err = os.Open("/proc/thread-self/ns/ipc")
		}
		return err
	})
	for _, name := range names {
		var c *container
		if err == nil {
			c, err = p.newContainer(name)
		}
		if err != nil {
			return p, err
		}
		p.containers, p.trees[name], err = append(p.containers, c), files.Tree{Root: c.Bundle.Rootfs()}, c.remove(ctx)
	}
	return p, errors.Join(err, os.RemoveAll(dir+volume), os.Mkdir(dir+volume, 0o700))
}

func linkTo(file *os.File) string { return fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), file.Fd()) }

func (p *pod) checkpoint() (pod checkpoint.Pod) {
	for _, c := range p.containers {
		pod.Containers = append(pod.Containers, c.Container)
	}
	return pod
}

// askAll returns the containers' checksums.
func (p *pod) askAll(ctx context.Context, line command) (all string, err error) {
	for _, c := range p.containers {
		answer, err := c.ask(ctx, line)
		if all += answer; err != nil {
			return "", err
		}
	}
	return all, nil
}

// restore leaves the containers frozen. Discard the results, also after an error.
func (p *pod) restore(ctx context.Context, staged string) (all []*criu.Restored, err error) {
	var mu sync.Mutex
	var dumps []ipc.Container
	for _, c := range p.containers {
		dumps = append(dumps, ipc.Container{Bundle: c.Bundle, Images: criu.Dir(filepath.Join(staged, c.Name)).Images()})
	}
	err = ipc.Restore(dumps, func(dump ipc.Container, options []string) error {
		c := p.containers[slices.Index(dumps, dump)]
		restore, err := criu.PrepareRestore(c.Bundle, criu.Dir(filepath.Join(staged, c.Name)), func() error {
			return c.start(ctx, "restore", "--image-path", string(dump.Images))
		})
		if err != nil {
			return err
		}
		defer restore.Close()
		// A program that is killed gives no checksum.
		restored, err := restore.Finish(ctx, func(error) {}, options...)
		mu.Lock()
		defer mu.Unlock()
		if err == nil {
			all = append(all, restored)
		}
		return err
	})
	return all, err
}

func (p *pod) remove(ctx context.Context) (err error) {
	for _, c := range p.containers {
		err = errors.Join(err, c.remove(ctx))
	}
	_, _ = p.network.Close(), p.ipc.Close()
	return err
}
