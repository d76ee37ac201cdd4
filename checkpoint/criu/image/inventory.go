package image

import (
	"encoding/binary"
	"fmt"
	"os"

	"github.com/checkpoint-restore/go-criu/v7/crit/images/inventory"
	"google.golang.org/protobuf/proto"
)

// EditInventory rewrites the inventory, which alone has one magic number and one entry.
func EditInventory(dir Dir, edit func(*inventory.InventoryEntry)) error {
	const magicSize = 4
	path := dir.File("inventory")
	data, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	var entry inventory.InventoryEntry
	if _, err := decode(data[min(magicSize, len(data)):], &entry); err != nil {
		return fmt.Errorf("image %s: %w", path, err)
	}
	edit(&entry)
	encoded, err := proto.Marshal(&entry)
	if err != nil {
		return err
	}
	return replace(path, append(binary.LittleEndian.AppendUint32(data[:magicSize], uint32(len(encoded))), encoded...))
}
