package facade

import (
	"context"
	"encoding/json"
	"errors"
	"io/fs"
	"os"

	"drover.dev/drover/checkpoint/bundle"
	"drover.dev/drover/checkpoint/facade/hook"
)

// addressNote is the file in a sandbox's bundle by which its shim tells the agent of the pod's facade.
const addressNote = "facade.json"

func noteAddress(sandbox bundle.Bundle, pod *hook.Pod) error {
	address, err := pod.Address()
	if err != nil {
		return err
	}
	text, _ := json.Marshal(address)
	return os.WriteFile(sandbox.File(addressNote), text, 0o600)
}

// addressOf returns nil for a pod that has no facade.
func addressOf(sandbox bundle.Bundle) (address *hook.Address, err error) {
	text, err := os.ReadFile(sandbox.File(addressNote))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	err = json.Unmarshal(text, &address)
	return address, err
}

func tableOf(sandbox bundle.Bundle) (hook.Table, error) {
	address, err := addressOf(sandbox)
	if address == nil || err != nil {
		return hook.Table{}, err
	}
	return address.OpenTable()
}

// AwaitServed returns when the facade of a frozen pod's last move has nothing left to write to its memory.
func AwaitServed(ctx context.Context, sandbox bundle.Bundle) error {
	address, err := addressOf(sandbox)
	if address == nil || err != nil {
		return err
	}
	return address.AwaitServed(ctx)
}
