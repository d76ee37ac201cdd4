package nodesetup

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/cespare/xxhash/v2"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"drover.dev/drover/checkpoint/criu"
	"drover.dev/drover/checkpoint/selftest"
	"drover.dev/drover/internal/doctor"
	"drover.dev/drover/internal/layout"
	"drover.dev/drover/internal/nodesetup/containerdconf"
	"drover.dev/drover/internal/settings"
	agent "drover.dev/drover/kubelet-plugin"
	"drover.dev/drover/kubelet-plugin/health"
	"drover.dev/drover/kubelet-plugin/node"
)

const (
	agentUnit     = "drover-agent.service"
	agentUnitFile = "/etc/systemd/system/" + agentUnit
	runcConfig    = criu.RuncConfig
	commandLink   = "/usr/local/bin/drover-agent"

	// The Debian package's scripts take this file's presence to mean that the node is set up.
	receiptFile    = "/etc/drover/installed.json"
	receiptVersion = 1
)

// Node is the node that this process runs on.
type Node struct {
	// Agent has the settings that the agent runs with.
	Agent      agent.Config
	Containerd Containerd
	// Forget has Install ignore what earlier runs knew of containerd.
	Forget bool
	// Out is told of each change.
	Out io.Writer
}

// receipt is what one run of Install leaves for the next, and for Uninstall.
type receipt struct {
	Version    int        `json:"version"`
	Containerd Containerd `json:"containerd"`
	// Revision sums up all that the agent was last started with.
	Revision string `json:"revision,omitempty"`
}

func readReceipt() (r receipt, err error) {
	text, err := layout.Read(receiptFile)
	if err != nil || text == "" {
		return receipt{Version: receiptVersion}, err
	}
	if err := json.Unmarshal([]byte(text), &r); err != nil {
		return r, fmt.Errorf("read %s: %w", receiptFile, err)
	}
	if r.Version != receiptVersion {
		return r, fmt.Errorf("%s has version %d, which this release does not know", receiptFile, r.Version)
	}
	return r, nil
}

func (r receipt) write() error {
	content, err := json.MarshalIndent(r, "", "  ")
	if err == nil {
		_, err = put(receiptFile, append(content, '\n'), 0o644)
	}
	return err
}

func (n Node) say(format string, args ...any) { _, _ = fmt.Fprintf(n.Out, format+"\n", args...) }

// containerd returns the node's, as far as the operator and the last run have named it.
func (n Node) containerd(last receipt) daemon {
	return daemon{socket: n.Agent.ContainerdSocket, Containerd: Containerd{
		Config: cmp.Or(n.Containerd.Config, last.Containerd.Config), Unit: cmp.Or(n.Containerd.Unit, last.Containerd.Unit),
	}}
}

// Install sets the node up from a release's files, or brings it up to date, and returns once the agent has passed its
// self-test. The agent is left the settings in own. Install restarts only the services whose files it changed, after the
// moves under way, and containerd only in the node's turn. It changes nothing if it finds the node unfit.
func (n Node) Install(ctx context.Context, release fs.FS, own []settings.Setting) error {
	dropIn, dropInErr := readRooted(release, layout.DropIn)
	unit, unitErr := readRooted(release, layout.Unit)
	criuOptions, optionsErr := fs.ReadFile(release, layout.RuncConfig)
	if err := cmp.Or(dropInErr, unitErr, optionsErr); err != nil {
		return fmt.Errorf("run the drover-agent of the package or the unpacked tarball, which has its other files beside it: %w", err)
	}
	record, err := readReceipt()
	if err != nil {
		return err
	}
	if n.Forget {
		record.Containerd = Containerd{}
	}
	report := &doctor.Report{Out: n.Out, Quiet: true}
	containerd, now, _ := n.examineFitness(ctx, report, record)
	if err := report.Err(); err != nil {
		return fmt.Errorf("this node cannot run Drover, and nothing was changed: %w", err)
	}
	runtime, runtimeErr := containerd.plan(now, dropIn)
	nodeSettings, settingsErr := settings.FormatYAML(own)
	otherOptions, otherErr := layout.Read(runcConfig)
	revision, revisionErr := revisionOf(release)
	api, apiErr := connect(n.Agent.Kubeconfig)
	if err := cmp.Or(requireOwnRoot(release), runtimeErr, settingsErr, otherErr, revisionErr, apiErr); err != nil {
		return err
	}

	// Where a boot empties /etc, no agent is there to do this.
	if !now.hasRuntime {
		if err := node.Label(ctx, api, n.Agent.NodeName, false); err != nil {
			return err
		}
	}
	if record.Revision != "" && revision != record.Revision {
		if err := n.awaitMoves(ctx, api); err != nil {
			return err
		}
	}
	if err := n.installRuntime(ctx, api, containerd, release, dropIn, runtime.restarts); err != nil {
		return err
	}
	record.Containerd = containerd.Containerd
	if err := errors.Join(record.write(), containerd.setHook(ctx, true), linkIfWritable(commandTarget(), commandLink)); err != nil {
		return err
	}
	// Pods on the stock runtime are dumped by containerd's own runc.
	if now.programDir != "" {
		if err := linkIfWritable(ownCRIU(), filepath.Join(now.programDir, "criu")); err != nil {
			return err
		}
	}
	changed, err := apply(containerdconf.Files{
		runcConfig:          containerdconf.WithBlock(otherOptions, string(criuOptions)),
		agentUnitFile:       unit,
		layout.NodeSettings: "# Written by drover-agent install. Your own settings go in " + layout.Settings + ".\n" + string(nodeSettings),
	})
	if err != nil {
		return err
	}
	if len(changed) > 0 {
		record.Revision = ""
	}
	if err := n.startAgent(ctx, record, revision); err != nil {
		return err
	}
	return n.finish(ctx, api)
}

// installRuntime copies the release, and has containerd run with its runtime.
func (n Node) installRuntime(ctx context.Context, api client.Client, containerd daemon, release fs.FS, dropIn string, restarts bool) (err error) {
	turn, held := turn{api, n.Agent.NodeName, n.say}, false
	if restarts {
		if held, err = turn.await(ctx); err != nil {
			return err
		}
	}
	restarted := false
	if err = copyRelease(release); err == nil {
		restarted, err = containerd.addRuntime(ctx, dropIn)
	}
	if restarted && err == nil {
		n.say("Added the drover runtime to %s, and restarted %s.", containerd.Config, containerd.Unit)
	}
	// A node whose containerd stays down keeps its turn, which holds the others back.
	ctx = context.WithoutCancel(ctx)
	if _, down := containerd.ask(ctx); down != nil {
		return cmp.Or(err, down)
	}
	return errors.Join(err, turn.end(ctx, held))
}

// revisionOf sums up a release and the operator's settings.
func revisionOf(release fs.FS) (string, error) {
	sum := xxhash.New()
	err := eachFile(release, func(_ string, content []byte, _ fs.FileMode) error { _, err := sum.Write(content); return err })
	revision := fmt.Sprintf("%x", sum.Sum64())
	for _, file := range []string{layout.Settings, layout.Environment} {
		text, readErr := layout.Read(file)
		revision, err = revision+fmt.Sprintf("-%x", xxhash.Sum64String(text)), errors.Join(err, readErr)
	}
	return revision, err
}

// startAgent leaves an agent alone that runs with the present files, and has not failed its self-test.
func (n Node) startAgent(ctx context.Context, record receipt, revision string) error {
	if result, _ := health.ReadSelfTest(); revision == record.Revision && result.Passed {
		if _, err := systemctl(ctx, "is-active", agentUnit); err == nil {
			return nil
		}
	}
	if err := os.RemoveAll(health.File); err != nil {
		return err
	}
	// Enabling also reloads the units.
	for _, verb := range []string{"enable", "restart"} {
		if _, err := systemctl(ctx, verb, agentUnit); err != nil {
			return err
		}
	}
	n.say("Started %s.", agentUnit)
	record.Revision = revision
	return record.write()
}

// finish labels the node, which can run Drover pods now, and waits to hear whether it can also move them.
func (n Node) finish(ctx context.Context, api client.Client) error {
	if err := node.Label(ctx, api, n.Agent.NodeName, true); err != nil {
		return err
	}
	result, err := awaitStart(ctx, selftest.Patience(), func(context.Context) (health.SelfTest, error) { return health.ReadSelfTest() })
	if err != nil {
		return fmt.Errorf("%w; see `journalctl -u %s`", err, agentUnit)
	}
	if !result.Passed {
		return fmt.Errorf("the agent runs, but its self-test failed (see `drover-agent doctor`): %s", result.Message)
	}
	n.say("Drover %s is ready on node %s.", result.AgentVersion, n.Agent.NodeName)
	return nil
}
